"""llama.cpp's `llama-bench`, on a file with a Llama's own weights. It samples no token."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from benchmarks.peers import CannotRun


@contextmanager
def decoder(model: Any, tokens: int) -> Iterator[Callable[[], float]]:
    """A function that gives the seconds that it takes to decode this many tokens."""
    if (program := shutil.which("llama-bench")) is None:
        raise CannotRun("llama-bench is not on the PATH")
    with tempfile.TemporaryDirectory() as folder:
        _write(model, path := str(Path(folder, "model.gguf")))
        settings = {"-m": path, "-p": 0, "-n": tokens, "-t": torch.get_num_threads(), "-r": 1}
        command = [program, "-o", "json", *(str(x) for pair in settings.items() for x in pair)]

        def seconds() -> float:
            output = subprocess.run(command, capture_output=True, check=True).stdout
            return json.loads(output)[0]["avg_ns"] / 1e9

        yield seconds


def _write(model: Any, path: str) -> None:
    """The heads' features stay in transformers' order for RoPE, which costs the same."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        own, weight = names.get_name(name, try_suffixes=[".weight"]), parameter.detach()
        if weight.ndim == 2 and weight.dtype is torch.bfloat16:
            bfloat16 = gguf.GGMLQuantizationType.BF16
            writer.add_tensor(own, weight.view(torch.uint8).numpy(), raw_dtype=bfloat16)
        else:
            writer.add_tensor(own, weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
