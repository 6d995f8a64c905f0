"""OpenVINO's ScaledDotProductAttention, between the transposes that a converted model has."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from benchmarks.layer_rows import LayerWorkload
from benchmarks.peers import CannotRun, need_inference
from benchmarks.rows import Workload
from benchmarks.timing import Call

SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]


def attention(work: Workload) -> Call:
    row = work.row
    need_inference(row)
    openvino = import_openvino()
    from openvino import opset13 as ops

    core, precision = openvino.Core(), {"float32": "f32", "bfloat16": "bf16"}[row.dtype]
    if precision == "bf16" and "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        raise CannotRun("needs a CPU with bfloat16 instructions")
    element = getattr(openvino.Type, precision)

    if row.decodes:  # GQA groups fold into the query axis, so that no KV head is repeated
        inputs = [work.q.reshape(row.batch, row.kv_heads, -1, row.size), work.k, work.v]
    else:
        inputs = [x.transpose(1, 2) for x in (work.q, work.k, work.v)]
    if work.additive is not None:
        inputs.append(work.additive)

    def transposed(node: Any) -> Any:
        return node if row.decodes else ops.transpose(node, SWAP_HEADS_AND_TOKENS)

    def shared(x: Tensor) -> Any:
        return openvino.Tensor(x.view(torch.uint8).numpy(), openvino.Shape(x.shape), element)

    slots = [ops.parameter(list(x.shape), element) for x in inputs]
    node = ops.scaled_dot_product_attention(
        *map(transposed, slots[:3]), *slots[3:], causal=row.pattern == "causal"
    )
    request = make_request(core, openvino.Model([transposed(node)], slots), precision)
    out = work.q.new_empty(*inputs[0].shape[:-1], row.d_v)
    request.set_input_tensors(dict(enumerate(map(shared, inputs))))
    request.set_output_tensor(shared(out))
    heads = out.view(*work.q.shape[:-1], row.d_v) if row.decodes else out.transpose(1, 2)

    def call() -> Tensor:
        request.infer(share_outputs=True)
        return heads

    return call


def layer(work: LayerWorkload) -> Call:
    openvino = import_openvino()
    from openvino import opset13 as ops

    module, shape = work.layer, list(work.x.shape)
    slot = ops.parameter(shape, openvino.Type.f32)

    def linear(x: Any, weight: Tensor, bias: Tensor) -> Any:
        return ops.add(ops.matmul(x, weight.numpy(), False, True), bias.numpy())

    split = [*shape[:2], work.row.heads, -1]
    q, k, v = (
        ops.transpose(ops.reshape(linear(slot, *pair), split, False), SWAP_HEADS_AND_TOKENS)
        for pair in zip(module.in_proj_weight.chunk(3), module.in_proj_bias.chunk(3), strict=True)
    )
    z = ops.transpose(ops.scaled_dot_product_attention(q, k, v), SWAP_HEADS_AND_TOKENS)
    node = linear(ops.reshape(z, shape, False), module.out_proj.weight, module.out_proj.bias)
    request = make_request(openvino.Core(), openvino.Model([node], [slot]), "f32")
    out = torch.empty_like(work.x)
    request.set_input_tensor(openvino.Tensor(work.x.numpy(), shared_memory=True))
    request.set_output_tensor(openvino.Tensor(out.numpy(), shared_memory=True))

    def call() -> Tensor:
        request.infer(share_outputs=True)
        return out

    return call


def import_openvino() -> Any:
    if find_spec("openvino_telemetry"):
        raise CannotRun("openvino-telemetry would report usage; uninstall it")
    import openvino

    return openvino


def make_request(core: Any, model: Any, precision: str) -> Any:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": precision,
        "ENABLE_CPU_PINNING": False,  # it would pin the thread that the other side runs on too
    }
    return core.compile_model(model, "CPU", settings).create_infer_request()
