"""Opens an image file, within limits, and hands it to a checkpoint's image processor."""

import io
import math
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from aviary.errors import InvalidRequest
from aviary.modeling.vision.families import Vision

MAX_PIXELS = 50_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Some others would run programs.
_MOST_RATIO = 200


def open_picture(content: bytes, param: str) -> Image.Image:
    """Return it as a viewer shows it: upright, and on white."""
    try:
        picture = Image.open(io.BytesIO(content), formats=_FORMATS)
        if math.prod(picture.size) > MAX_PIXELS:
            raise Image.DecompressionBombError
        if max(picture.size) > _MOST_RATIO * min(picture.size):
            raise InvalidRequest(
                f"An image is over {_MOST_RATIO} times as long as it is wide. Crop it.", param=param
            )
        upright = ImageOps.exif_transpose(picture)
        if upright.mode.startswith("I"):  # 16 bits, which converting would clip.
            upright = upright.convert("I").point(lambda value: value / 256)
        if upright.has_transparency_data:
            upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
        return upright.convert("RGB")
    except Image.DecompressionBombError:
        raise InvalidRequest(
            f"An image has more than {MAX_PIXELS:,} pixels. Make it smaller.", param=param
        ) from None
    except (OSError, ValueError, SyntaxError):
        raise InvalidRequest(
            f"An image is cut short, damaged, or not one of {', '.join(_FORMATS)}. Save it again.",
            param=param,
        ) from None


class PictureProcessor:
    def __init__(self, folder: Path, vision: Vision) -> None:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        self._processor = AutoImageProcessor.from_pretrained(folder, backend="pil", local_files_only=True)
        self._options = vision.family.options(vision.config)

    def __call__(self, content: bytes, param: str = "messages") -> Any:
        """Returns numpy arrays."""
        picture = open_picture(content, param)
        try:
            return self._processor([[picture]], return_tensors="np", **self._options)
        except ValueError as error:
            raise InvalidRequest(
                f"This model cannot take an image of that size: {error}", param=param
            ) from None
