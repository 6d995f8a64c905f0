"""An image file as a model's inputs."""

from pathlib import Path
from typing import Any

from headwise.core.errors import needs_extra
from headwise.heads.models import pretrained
from headwise.heads.models.prompts import Prompt, check_takes, with_own_words


def from_image(model: Any, name: str, path: Path) -> Prompt:
    with needs_extra("models", "PIL"):
        from PIL import Image, ImageOps

    check_takes(model, "pixel_values")
    with path.open("rb") as file:
        try:
            image = ImageOps.exif_transpose(Image.open(file)).convert("RGBA")
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            known = not isinstance(error, Image.UnidentifiedImageError)
            reason = error if known else "give a PNG, a JPEG or the like"
            raise ValueError(f"{path} cannot be read as an image: {reason}") from None
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    inputs = dict(
        pretrained.load_image_processor(name)(image, return_tensors="pt").to(model.device)
    )
    if model.config.is_encoder_decoder and model.can_generate():
        return with_own_words(model, "an image", inputs)
    return Prompt("an image", inputs)
