"""Pretrained encoders on prose, against torch and the runtimes that people export them to."""

import copy
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import headwise
from benchmarks import models, prose, timing
from benchmarks.jobs import Job, Plan, Record
from benchmarks.peers import CannotRun, exported

MINILM, BERT = models.ENCODER, "google-bert/bert-base-uncased"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
RUNTIMES = "ort", "openvino"


class TextRow(NamedTuple):
    model: str
    work: str
    texts: Callable[[Plan], list[str]]
    most_tokens: int = 256


def _sorted_passages(plan: Plan) -> list[str]:
    """The longest of twelve batches, sorted by length as sentence-transformers sorts them."""
    return sorted(prose.passages(12 * plan.tokens(24)), key=len)[-plan.tokens(24) :]


ROWS = {
    "minilm-query": TextRow(MINILM, "one query", lambda plan: [prose.QUERY]),
    "minilm-sorted": TextRow(MINILM, "passages sorted by length", _sorted_passages),
    "minilm-unsorted": TextRow(
        MINILM, "passages as they come", lambda plan: prose.passages(24)[-plan.tokens(12) :]
    ),
    "bert-query": TextRow(BERT, "one query", lambda plan: [prose.QUERY]),
    "bert-document": TextRow(BERT, "one document", lambda plan: [prose.document()[:4000]], 400),
}


def encoders(plan: Plan) -> list[Job]:
    return [
        Job(name, partial(_against, peer, row, plan), peer)
        for model in (MINILM, BERT)
        for peer in ("torch", *RUNTIMES)
        for name, row in ROWS.items()
        if row.model == model
    ]


def other_encoders(plan: Plan) -> list[Job]:
    query, padded = ROWS["minilm-query"], ROWS["minilm-sorted"]
    return [
        Job("encode", partial(_encode, plan)),
        Job("rerank", partial(_rerank, plan)),
        Job("sorted-padded", partial(_against, "padded", padded, plan)),
        Job("unsorted-padded", partial(_against, "padded", ROWS["minilm-unsorted"], plan)),
        *(
            Job(f"{name}-{peer}", partial(_against, peer, row, plan))
            for peer in ("install", "bfloat16", "float16", "compile", "int8")
            for name, row in (("query", query), ("sorted", padded))
        ),
        Job("vit", partial(_vit, plan)),
        Job("whisper-encoder", partial(_whisper, plan)),
    ]


# By the peer: what headwise runs as, and what it is compared with.
_SIDES = {
    "torch": ("", "torch"),
    "ort": ("", "ONNX Runtime"),
    "openvino": ("", "OpenVINO"),
    "padded": (", with `unpad=False`", "torch"),
    "install": (", under `install`", "torch"),
    "bfloat16": (", in bfloat16", "our own float32"),
    "float16": (", in float16", "our own float32"),
    "compile": ("", "`torch.compile` with freezing"),
    "int8": ("", "ONNX Runtime in int8"),
}


@torch.no_grad()
def _against(peer: str, row: TextRow, plan: Plan) -> Record:
    tokenizer, _ = _load(row.model)
    limit = {"truncation": True, "max_length": max(plan.tokens(row.most_tokens), 16)}
    batch = dict(tokenizer(row.texts(plan), padding=True, return_tensors="pt", **limit))
    real, (how, against) = batch["attention_mask"].bool(), _SIDES[peer]
    sizes = f"{len(real)} x {real.shape[1]} tokens, {real.float().mean():.0%} of them real"
    sizes = sizes if len(real) > 1 else f"{real.shape[1]} tokens"
    record = {"inputs": f"{row.model.partition('/')[2]}, {row.work}: {sizes}{how}", "peer": against}
    try:
        ours, theirs = (partial(side, batch) for side in _sides(peer, row.model))
    except (CannotRun, ModuleNotFoundError) as reason:
        return record | {"reason": str(reason)}
    if peer == "install":
        return record | timing.under_install(theirs, plan.pairs)
    if peer == "int8":
        ours(), theirs()  # its results are not float32's
    else:
        timing.check_agreement(ours()[real], theirs()[real])
    two_pools = peer in (*RUNTIMES, "int8")
    return record | timing.alternate(ours, theirs, plan.pairs, two_pools=two_pools)


@lru_cache(maxsize=1)
def _load(name: str) -> tuple[Any, Any]:
    from transformers import AutoModel, AutoTokenizer

    return AutoTokenizer.from_pretrained(name), models.pretrained(AutoModel, name)


@lru_cache(maxsize=1)
def _sides(peer: str, name: str) -> tuple[exported.Encoder, exported.Encoder]:
    model = _load(name)[1]

    def encoder(module: Any) -> exported.Encoder:
        return lambda batch: module(**batch).last_hidden_state

    ours, theirs = copy.deepcopy(model), copy.deepcopy(model)
    headwise.accelerate(ours, unpad=peer != "padded")
    if peer in ("bfloat16", "float16"):
        headwise.accelerate(theirs, unpad=True)
        ours.to(getattr(torch, peer))
    elif peer == "compile":
        theirs = torch.compile(theirs, dynamic=True, options={"freezing": True})
    elif peer == "openvino":
        return encoder(ours), exported.open_vino(theirs)
    elif peer in ("ort", "int8"):
        return encoder(ours), exported.onnx_runtime(theirs, int8=peer == "int8")
    return encoder(ours), encoder(theirs)


def _encode(plan: Plan) -> Record:
    from sentence_transformers import SentenceTransformer

    texts = prose.passages(plan.tokens(256))
    both = models.both(SentenceTransformer(MINILM, device="cpu"))
    calls = [partial(model.encode, texts, convert_to_tensor=True) for model in both]
    inputs = f"`SentenceTransformer.encode` of {len(texts)} passages, all-MiniLM-L6-v2"
    return {"inputs": inputs, "peer": "torch", **timing.compare(*calls, plan.pairs)}


def _rerank(plan: Plan) -> Record:
    from sentence_transformers import CrossEncoder

    pairs = [(prose.QUERY, text) for text in prose.passages(plan.tokens(32))]
    both = models.both(CrossEncoder(RERANKER, device="cpu"))
    calls = [partial(model.predict, pairs, convert_to_tensor=True) for model in both]
    inputs = f"`CrossEncoder.predict` of {len(pairs)} pairs, ms-marco-MiniLM-L6-v2"
    return {"inputs": inputs, "peer": "torch", **timing.compare(*calls, plan.pairs)}


def _vit(plan: Plan) -> Record:
    from transformers import AutoModel

    model = models.pretrained(AutoModel, "google/vit-base-patch16-224")
    return _on_noise(model, (1, 3, 224, 224), "vit-base-patch16-224, one image", plan)


def _whisper(plan: Plan) -> Record:
    from transformers import AutoModel

    model = models.pretrained(AutoModel, models.WHISPER).encoder
    return _on_noise(model, (1, 80, 3000), "whisper-tiny's encoder, 30 s of audio", plan)


@torch.no_grad()
def _on_noise(model: Any, shape: tuple[int, ...], inputs: str, plan: Plan) -> Record:
    def hidden_states(module: Any) -> Tensor:
        return module(x).last_hidden_state

    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    calls = [partial(hidden_states, module) for module in models.both(model)]
    return {"inputs": inputs, "peer": "torch", **timing.compare(*calls, plan.pairs)}
