"""PyTorch: SDPA, SDPA with GQA groups folded into the query axis, and compiled FlexAttention."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.peers import CannotRun, need_inference
from benchmarks.rows import Workload
from benchmarks.timing import Call


def sdpa(work: Workload) -> Call:
    return work.call(
        partial(
            scaled_dot_product_attention,
            attn_mask=work.additive,
            dropout_p=work.row.dropout,
            is_causal=work.row.pattern == "causal",
            enable_gqa=work.row.group > 1,
        )
    )


def folded_sdpa(work: Workload) -> Call:
    """Each group of query heads becomes more queries of one head, so keys are read once."""
    row = work.row
    if row.group == 1:
        raise CannotRun("only for GQA")

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        folded = q.reshape(row.batch, row.kv_heads, -1, row.size)
        return scaled_dot_product_attention(folded, k, v).reshape(*q.shape[:-1], row.d_v)

    return work.call(attend)


def flex(work: Workload) -> Call:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    row, bias = work.row, work.bias
    need_inference(row)
    options: dict[str, Any] = {"enable_gqa": row.group > 1}
    if row.pattern:
        options["block_mask"] = create_block_mask(
            _predicate(work), row.batch, None, row.n_q, row.n_k, device="cpu"
        )
    if bias is not None:
        options["score_mod"] = lambda score, b, h, i, j: score + bias[0, h, i, j]
    torch.compiler.reset()  # past a few shapes, torch.compile would silently stop compiling
    return work.call(partial(torch.compile(flex_attention, dynamic=False), **options))


def _predicate(work: Workload) -> Callable[..., Tensor]:
    window, lengths = work.row.window, torch.from_numpy(work.lengths)
    boundaries = torch.from_numpy(work.boundaries)
    document = torch.bucketize(torch.arange(work.row.n_k), boundaries, right=True)
    return {
        "causal": lambda b, h, i, j: j <= i,
        "padded": lambda b, h, i, j: j < lengths[b],
        "window": lambda b, h, i, j: (j <= i) & (i - j < window),
        "packed": lambda b, h, i, j: (j <= i) & (document[i] == document[j]),
    }[str(work.row.pattern)]
