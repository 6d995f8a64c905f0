"""An image file, as the model gets it and as the explorer shows it."""

import numpy as np
import pytest
import transformers
from heads import tiny
from PIL import Image

import headwise
from headwise.cli.survey.images import from_image
from headwise.heads import explorer_data
from headwise.heads.models import pretrained


@pytest.mark.parametrize("mode", ["RGBA", "P"])
def test_transparency_becomes_white_and_colours_stay_true(tmp_path, mode):
    tiny.build("vit").save_pretrained(tmp_path)
    transformers.ViTImageProcessorPil(
        size={"height": 32, "width": 32}, image_mean=[0.5, 0.4, 0.3], image_std=[0.2, 0.3, 0.4]
    ).save_pretrained(tmp_path)
    image = Image.new("RGBA", (32, 32), (0, 0, 0, 0))
    image.paste((20, 10, 60, 255), (8, 8, 24, 24))
    image.convert(mode).save(tmp_path / "shape.png")
    model = pretrained.load_model(str(tmp_path))
    inputs = from_image(model, str(tmp_path), tmp_path / "shape.png").inputs
    found = headwise.survey(model, **inputs)
    data = explorer_data.gather(found.layers, found._sources, 0, 10**6, None)
    pixels = data["sequences"][0]["image"]["pixels"]
    np.testing.assert_array_equal([pixels[0, 0], pixels[16, 16]], [(255, 255, 255), (20, 10, 60)])
