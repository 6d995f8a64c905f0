"""ONNX Runtime: the standard Attention, and the two contrib operators that take q, k, v."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

import headwise
from benchmarks.layer_rows import LayerWorkload
from benchmarks.peers import CannotRun, need_inference
from benchmarks.rows import Workload
from benchmarks.timing import Call

CONTRIB = "com.microsoft"


def attention(work: Workload) -> Call:
    row = _float32_inference(work).row
    mask = _full_rows(work)
    if row.decodes:
        return _operator(work, "Attention", "", [work.q, work.k, work.v, mask], {})
    sizes = {"q_num_heads": row.heads, "kv_num_heads": row.kv_heads}
    inputs = [*map(headwise.merge_heads, (work.q, work.k, work.v)), mask]
    return _operator(work, "Attention", "", inputs, {"is_causal": row.pattern == "causal", **sizes})


def multi_head(work: Workload) -> Call:
    row = _float32_inference(work).row
    if row.group > 1:
        raise CannotRun("no GQA")
    padded = row.pattern == "padded"
    lengths = torch.from_numpy(work.lengths).int() if padded else None
    inputs = [*map(headwise.merge_heads, (work.q, work.k, work.v)), None, lengths]
    inputs.append(None if padded else work.additive)
    settings = {"num_heads": row.heads, "unidirectional": row.pattern == "causal"}
    return _operator(work, "MultiHeadAttention", CONTRIB, inputs, settings)


def group_query(work: Workload) -> Call:
    """The newest keys go into a cache that the operator shares, as in ONNX Runtime's generation."""
    row = _float32_inference(work).row
    if row.d_v != row.size:
        raise CannotRun("needs d_v = d_k")
    bias = None if row.pattern == "window" else _full_rows(work)
    new = [headwise.merge_heads(x[:, :, -row.n_q :]) for x in (work.q, work.k, work.v)]
    cache = [x.clone(memory_format=torch.contiguous_format) for x in (work.k, work.v)]
    last_key = torch.full((row.batch,), row.n_k - 1, dtype=torch.int32)
    total = torch.tensor([row.n_k], dtype=torch.int32)
    inputs = [*new, *cache, last_key, total, None, None, None, bias]
    settings = {
        "num_heads": row.heads,
        "kv_num_heads": row.kv_heads,
        "causal": row.pattern in ("causal", "window") or row.decodes,
        "local_window_size": row.window if row.pattern == "window" else -1,
    }
    return _operator(work, "GroupQueryAttention", CONTRIB, inputs, settings, in_place=cache)


def layer(work: LayerWorkload) -> Call:
    """The contrib `Attention`, which holds the first three projections, then the fourth."""
    module, x = work.layer, work.x.numpy()
    constants = {
        "w_qkv": module.in_proj_weight.T,
        "b_qkv": module.in_proj_bias,
        "w_o": module.out_proj.weight.T,
        "b_o": module.out_proj.bias,
    }
    nodes = [
        helper.make_node(
            "Attention", ["x", "w_qkv", "b_qkv"], ["z"], domain=CONTRIB, num_heads=work.row.heads
        ),
        helper.make_node("MatMul", ["z", "w_o"], ["product"]),
        helper.make_node("Add", ["product", "b_o"], ["out"]),
    ]
    weights = [
        numpy_helper.from_array(w.contiguous().numpy(), name) for name, w in constants.items()
    ]
    out = torch.empty_like(work.x)
    return _bound(_session(nodes, {"x": x}, ["out"], weights), {"x": x}, {"out": out.numpy()}, out)


def _full_rows(work: Workload) -> Tensor | None:
    """These operators' additive masks do not broadcast along the queries."""
    return None if work.additive is None else work.additive.expand(-1, -1, work.row.n_q, -1)


def _float32_inference(work: Workload) -> Workload:
    need_inference(work.row)
    if work.row.dtype == "bfloat16":
        raise CannotRun("no bfloat16 kernel on the CPU")
    return work


def _operator(
    work: Workload,
    name: str,
    domain: str,
    inputs: list[Any],
    attributes: dict[str, int],
    in_place: Sequence[Tensor] = (),
) -> Call:
    """A graph of one node. Inputs and outputs are bound once, so that a call copies nothing."""
    row = work.row
    four_axes = inputs[0].ndim == 4
    shape = (row.heads, row.n_q, row.d_v) if four_axes else (row.n_q, row.heads * row.d_v)
    out = torch.empty(row.batch, *shape)
    fed = {f"in{i}": x.contiguous().numpy() for i, x in enumerate(inputs) if x is not None}
    results = {f"out{i}": x.numpy() for i, x in enumerate([out, *in_place])}
    slots = [f"in{i}" if x is not None else "" for i, x in enumerate(inputs)]
    node = helper.make_node(name, slots, list(results), domain=domain)
    node.attribute.extend(helper.make_attribute(key, int(x)) for key, x in attributes.items())
    heads = out if four_axes else headwise.split_heads(out, row.heads)
    return _bound(_session([node], fed, list(results)), fed, results, heads)


def _bound(session: Any, fed: dict[str, Any], results: dict[str, Any], out: Tensor) -> Call:
    binding = session.io_binding()
    for slot, array in fed.items():
        binding.bind_cpu_input(slot, array)
    for slot, array in results.items():
        binding.bind_output(slot, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def call(_bound_memory: object = (fed, results)) -> Tensor:
        session.run_with_iobinding(binding)
        return out

    return call


def _session(
    nodes: list[Any],
    inputs: dict[str, np.ndarray],
    outputs: list[str],
    constants: Sequence[Any] = (),
) -> Any:
    graph = helper.make_graph(
        nodes,
        "attention",
        [
            helper.make_tensor_value_info(slot, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for slot, x in inputs.items()
        ],
        [helper.make_tensor_value_info(slot, TensorProto.FLOAT, None) for slot in outputs],
        constants,
    )
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid(CONTRIB, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
    return open_session(model.SerializeToString())


def open_session(model: bytes | str) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # once a call is over
    onnxruntime.disable_telemetry_events()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
