"""Load a model and what prepares its input, by hub name or folder. Remote code is never run."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from headwise.core.errors import needs_extra

with needs_extra("models", "transformers"):
    import torch
    import transformers

from headwise.heads.models.modes import Setting


def load_model(name: str) -> Any:
    """The model in float32 and eval mode, with the output head that it was saved with."""
    with _loading("a model", name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        model = _model_class(config).from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False
        )
    return model.eval()


def load_tokenizer(name: str, download: bool = True) -> Any:
    with _loading("a tokenizer", name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, trust_remote_code=False, local_files_only=not download
        )
    # Without its files, transformers builds a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise ValueError(f"{name!r} has no tokenizer; save one there with save_pretrained")
    return tokenizer


def load_image_processor(name: str, download: bool = True) -> Any:
    with _loading("an image processor", name):
        # In transformers 5.17, the same name at the top level asks for torchvision.
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        return AutoImageProcessor.from_pretrained(
            name, trust_remote_code=False, local_files_only=not download
        )


def positions(model: Any, decoder: bool = False) -> int | None:
    """How many tokens the model, or its decoder, takes. None if it sets no limit, as T5 does."""
    if not isinstance(model, transformers.PreTrainedModel):
        return None
    config = model.config if model.config.is_encoder_decoder else model.config.get_text_config()
    if decoder and getattr(config, "max_target_positions", None):
        return config.max_target_positions
    limit = getattr(config, "max_position_embeddings", None)
    embeddings = getattr(model.base_model, "embeddings", None)
    padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    if limit and padding is not None:  # RoBERTa counts positions from after its padding id
        limit -= padding + 1
    return limit if limit and limit > 0 else None


def check_length(model: Any, n_tokens: int, decoder: bool = False) -> None:
    """Refuse a text that is longer than the model's positions."""
    limit = positions(model, decoder)
    if limit is not None and n_tokens > limit:
        raise ValueError(
            f"the text has {n_tokens:,} tokens, but the model has {limit:,} positions; "
            "shorten the text, or choose a model with a longer context"
        )


def _model_class(config: Any) -> Any:
    for architecture in config.architectures or ():
        saved = getattr(transformers, architecture, None)
        if isinstance(saved, type) and issubclass(saved, transformers.PreTrainedModel):
            return saved
    if type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModel


_ERRORS_ONLY = Setting(
    transformers.logging.ERROR,
    lambda logging: logging.get_verbosity(),
    lambda logging, level: logging.set_verbosity(level),
)


def errors_only() -> AbstractContextManager[None]:
    """Keep transformers' reports and warnings off the screen."""
    return _ERRORS_ONLY.held([transformers.logging])


@contextmanager
def _loading(what: str, name: str) -> Iterator[None]:
    """Load quietly, and turn transformers' failures into one short line."""
    logging = transformers.logging
    bars = logging.is_progress_bar_enabled()
    if Path(name).is_dir() or _is_cached(name):  # a download keeps its progress bar
        logging.disable_progress_bar()
    try:
        with errors_only():
            yield
    except Exception as error:  # each file format's reader raises its own kind
        raise ValueError(f"cannot load {what} from {name!r}: {_reason(name, error)}") from error
    finally:
        if bars:
            logging.enable_progress_bar()


def _is_cached(name: str) -> bool:
    try:
        return bool(transformers.utils.cached_file(name, "config.json", local_files_only=True))
    except (OSError, ValueError):
        return False


def _reason(name: str, error: Exception) -> str:
    path, said = Path(name), str(error).strip()
    if "trust_remote_code" in said:
        return "it needs code from its own repository, which headwise never runs"
    if path.is_file():
        return "that is a file; give the folder that holds config.json"
    if path.is_dir() and not (path / "config.json").is_file():
        return "the folder has no config.json; save a model there with save_pretrained"
    if not path.is_dir() and not _is_cached(name) and "gated" not in said:
        return (
            "there is no such folder, and the hub has no such model or cannot be reached. "
            "A hub name looks like openai-community/gpt2"
        )
    return said.split("\n")[0] or type(error).__name__
