"""A text encoder exported to ONNX Runtime or converted to OpenVINO, with dynamic shapes."""

import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.peers import CannotRun

NAMES = "input_ids", "attention_mask", "token_type_ids"

Encoder = Callable[[dict[str, Tensor]], Tensor]  # a tokenizer's output to the hidden states


class _HiddenStates(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> Tensor:
        given = {"attention_mask": attention_mask, "token_type_ids": token_type_ids}
        return self.model(input_ids, **given).last_hidden_state


def _example() -> tuple[Tensor, ...]:
    mask = torch.tensor([[1] * 9, [1] * 5 + [0] * 4])
    return 1000 * mask, mask, 0 * mask


def onnx_runtime(model: Any, int8: bool = False) -> Encoder:
    """With its transformer optimizer applied, and perhaps its dynamic quantisation."""
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers import optimizer

    from benchmarks.peers.onnx_runtime import open_session

    model.set_attn_implementation("eager")  # the pattern that the optimizer fuses
    axes = dict.fromkeys((*NAMES, "out"), {0: "batch", 1: "tokens"})  # noqa: RUF024
    sizes = model.config.num_attention_heads, model.config.hidden_size
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = str(Path(folder, "model.onnx"))
        torch.onnx.export(
            *(_HiddenStates(model).eval(), _example(), path),
            input_names=list(NAMES),
            output_names=["out"],
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
        optimized = optimizer.optimize_model(path, "bert", *sizes)
        if optimized.get_fused_operator_statistics()["Attention"] != model.config.num_hidden_layers:
            raise CannotRun("its optimizer did not recognise the exported attention")
        optimized.save_model_to_file(path)
        if int8:
            quantize_dynamic(path, path, extra_options={"DefaultTensorType": 1})
        session = open_session(path)
    return lambda batch: torch.from_numpy(session.run(None, _as_numpy(batch))[0])


def open_vino(model: Any) -> Encoder:
    from benchmarks.peers.open_vino import import_openvino, make_request

    openvino = import_openvino()
    with warnings.catch_warnings(action="ignore"):
        converted = openvino.convert_model(_HiddenStates(model).eval(), example_input=_example())
    request = make_request(openvino.Core(), converted, "f32")
    infer = partial(request.infer, share_inputs=True, share_outputs=True)
    return lambda batch: torch.from_numpy(infer(list(_as_numpy(batch).values()))[0])


def _as_numpy(batch: dict[str, Tensor]) -> dict[str, Any]:
    return {name: batch[name].numpy() for name in NAMES}
