"""Which of a model's inputs a layer's queries and keys come from, and what to call each of them."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from headwise.core.arrays import to_numpy
from headwise.heads.recording.spelling import spell

_NOT_TEXT = re.compile("vision|visual|audio")
_LONGEST_SIDE = 512  # of an image in a page


class Sources:
    """A pass's inputs, by side: "decoder" in the second half of an encoder-decoder, or "input"."""

    def __init__(self, model: Any, inputs: Mapping[str, Any], tokenizer: Any) -> None:
        config = getattr(model, "config", None)
        self.model_name = getattr(config, "name_or_path", "") or type(model).__name__
        self._saved_as = getattr(config, "name_or_path", "")
        self._tokenizer = tokenizer
        self._two_sided = getattr(
            config, "is_encoder_decoder", isinstance(model, torch.nn.Transformer)
        )
        self._patch_size = getattr(getattr(config, "vision_config", config), "patch_size", None)
        self._is_audio = "input_features" in inputs or "input_values" in inputs
        self._pixels = _snapshot(inputs.get("pixel_values"))
        decoder_ids, labels = inputs.get("decoder_input_ids"), inputs.get("labels")
        shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
        if decoder_ids is None and labels is not None and shift:
            decoder_ids = shift(labels=labels)
        self._ids = {"input": _snapshot(inputs.get("input_ids")), "decoder": _snapshot(decoder_ids)}

    def sides(self, name: str, kind: str) -> tuple[str, str]:
        """Those of a module's queries and of its keys."""
        side = "decoder" if self._two_sided and "decoder" in name.split(".") else "input"
        return side, "input" if kind == "cross" else side

    def stack(self, name: str, kind: str) -> dict[str, Any] | None:
        """Where a module of an encoder-decoder lies: its part, and its block if its name tells."""
        if not self._two_sided:
            return None
        side, _ = self.sides(name, kind)
        part = "cross" if kind == "cross" else "decoder" if side == "decoder" else "encoder"
        return {"part": part, "block": next(filter(str.isdigit, name.split(".")), None)}

    def ids(self, name: str, side: str, shape: tuple[int, ...]) -> np.ndarray | None:
        """The token ids, if they are what this module has (batch, n) of."""
        ids = self._ids[side]
        return None if ids is None or ids.shape != shape or _NOT_TEXT.search(name) else ids

    def describe(self, name: str, side: str, real: np.ndarray, entry: int) -> dict[str, Any]:
        """One batch entry's tokens, for the explorer. `real` is (batch, n)."""
        n = real.shape[1]
        described = {"padding": ~real[entry], "unit": "token", "image": None}
        ids = self.ids(name, side, real.shape)
        if ids is not None:
            return {**described, "labels": self._spell(ids[entry].tolist())}
        if side == "input" and (patches := self._patches(real.shape, entry)):
            return {**described, **patches}
        unit = "frame" if side == "input" and self._is_audio else "position"
        return {**described, "unit": unit, "labels": [f" {i}" for i in range(n)]}

    def _spell(self, ids: list[int]) -> list[str]:
        tokenizer = self._tokenizer = self._tokenizer or _local_tokenizer(self._saved_as)
        return [f" {i}" for i in ids] if tokenizer is None else spell(tokenizer, ids)

    def _patches(self, shape: tuple[int, ...], entry: int) -> dict[str, Any] | None:
        pixels, size = self._pixels, self._patch_size
        if pixels is None or not size or pixels.ndim != 4 or len(pixels) != shape[0]:
            return None
        height, width = np.broadcast_to(size, 2)
        rows, columns = int(pixels.shape[2] // height), int(pixels.shape[3] // width)
        extra = shape[1] - rows * columns  # a class token, and perhaps registers, come first
        if not 0 <= extra <= 16:
            return None
        labels = ["[CLS]", *(f"[extra {i}]" for i in range(1, extra))][:extra]
        labels += [f"patch {row},{column}" for row in range(rows) for column in range(columns)]
        picture = _picture(pixels[entry, :, : rows * height, : columns * width], self._saved_as)
        image = {"rows": rows, "columns": columns, "first": extra, "pixels": picture}
        return {"unit": "patch", "labels": labels, "image": image}


def _local_tokenizer(name: str) -> Any:
    """The tokenizer saved beside the model, if it is on this machine."""
    if name:
        from headwise.heads.models.pretrained import load_tokenizer

        with suppress(ValueError):
            return load_tokenizer(name, download=False)
    return None


def _true_colours(rgb: np.ndarray, name: str) -> np.ndarray | None:
    """Undoes the normalisation of the model's image processor, if that is on this machine."""
    if not name:
        return None
    from headwise.heads.models.pretrained import load_image_processor

    try:
        processor = load_image_processor(name, download=False)
    except ValueError:
        return None
    if getattr(processor, "do_normalize", False):
        rgb = rgb * np.asarray(processor.image_std) + np.asarray(processor.image_mean)
    if getattr(processor, "do_rescale", False):
        rgb = rgb / processor.rescale_factor
    return rgb


def _picture(channels: np.ndarray, name: str) -> np.ndarray:
    """Normalised (channels, height, width) back to bytes that can be shown: (height, width, 3)."""
    step = math.ceil(max(channels.shape[1:]) / _LONGEST_SIDE)
    rgb = np.nan_to_num(channels[[0, 1, 2] if len(channels) > 2 else [0] * 3, ::step, ::step])
    rgb = rgb.transpose(1, 2, 0)
    colours = _true_colours(rgb, name)
    if colours is None:  # all that is left is to stretch the range
        colours = 255 * (rgb - rgb.min()) / (np.ptp(rgb) or 1)
    return colours.round().clip(0, 255).astype(np.uint8)


def _snapshot(x: Any) -> np.ndarray | None:
    return to_numpy(x).copy() if isinstance(x, torch.Tensor) else None
