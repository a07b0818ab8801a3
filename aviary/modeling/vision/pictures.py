"""Opens an image file, within limits, and hands it to a checkpoint's image processor."""

import io
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, ImageOps

from aviary.errors import InvalidRequest
from aviary.modeling.vision.families import Layout, Name, Vision
from aviary.modeling.vision.sizes import Size

MAX_PIXELS = 50_000_000
_LARGE_PIXELS = 13_000_000
# Pillow runs other programs for some other formats.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_MAX_RATIO = 200
_STRIP_PIXELS = 1 << 20
_QUARTER_TURNS = (5, 6, 7, 8)  # The EXIF orientations that swap width and height.


class Picture:
    """An image file, of which only the header has been read. It can be decoded once."""

    def __init__(self, content: bytes, param: str = "messages") -> None:
        """Read an image file's header. Raise InvalidRequest if it is unreadable, too large or too narrow.

        `param` is the request field that errors name.
        """
        self.param = param
        with self._explaining():
            self._image = image = Image.open(io.BytesIO(content), formats=_FORMATS)
            self.pixels = image.width * image.height
            if self.pixels > MAX_PIXELS:
                raise Image.DecompressionBombError
            if self.pixels > (limit := _max_pixels(image)):
                message = (
                    f"An image of this kind may have {limit:,} pixels. Make it smaller, or save it as a PNG."
                )
                raise InvalidRequest(message, param=param)
            if max(image.size) > _MAX_RATIO * min(image.size):
                raise InvalidRequest(
                    f"An image is over {_MAX_RATIO} times as long as it is wide. Crop it.", param=param
                )
            # PNG's own method would decode the pixels. A TIFF is turned as it is decoded.
            exif = {} if image.format == "TIFF" else Image.Image.getexif(image)
            self._orientation = exif.get(ExifTags.Base.Orientation, 1)
        self.size = self._turn(Size(*image.size))  # The size once the image is turned upright.

    def check(self) -> bool:
        """Decode and close the image, and raise InvalidRequest if it is damaged.

        Return whether it has further frames or pages.
        """
        with self._explaining(), self._image as image:
            image.draft(None, (1, 1))
            image.load()
            return image.format != "MPO" and getattr(image, "is_animated", False)  # An MPO's are depth maps.

    def decode(self, size: Size, resample: int) -> Image.Image:
        """Return the image resized to `size`, as a viewer shows it: upright, and on white."""
        width, height = self._turn(size)
        with self._explaining():
            is_large = self.pixels > _LARGE_PIXELS
            resized = (self._narrow(width, height, resample) if is_large else _flatten(self._image)).resize(
                (width, height), resample
            )
            resized.getexif()[ExifTags.Base.Orientation] = self._orientation
            return ImageOps.exif_transpose(resized)

    def _narrow(self, width: int, height: int, resample: int) -> Image.Image:
        """Resize the image to its final width strip by strip, to avoid a second copy of all its pixels."""
        with closing(self._image) as image:
            image.draft(None, (width, height))  # A JPEG can be decoded at a half, a quarter or an eighth.
            narrow, rows = Image.new("RGB", (width, image.height)), max(_STRIP_PIXELS // image.width, 1)
            for top in range(0, image.height, rows):
                strip = _flatten(image.crop((0, top, image.width, min(top + rows, image.height))))
                narrow.paste(strip.resize((width, strip.height), resample), (0, top))
        return narrow

    def _turn(self, size: Size) -> Size:
        """Swap width and height if the EXIF orientation is a quarter turn."""
        return Size(size.height, size.width) if self._orientation in _QUARTER_TURNS else size

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Turn Pillow's errors into an InvalidRequest that says what to do."""
        try:
            yield
        except Image.DecompressionBombError:
            message = f"An image has more than {MAX_PIXELS:,} pixels. Make it smaller."
            raise InvalidRequest(message, param=self.param) from None
        except (OSError, ValueError, SyntaxError, RuntimeError):
            message = f"An image is cut short, damaged, or not one of {', '.join(_FORMATS)}. Save it again."
            raise InvalidRequest(message, param=self.param) from None


def _max_pixels(image: Image.Image) -> int:
    """Return the pixel limit for an image's format: what takes about 200 MB to decode.

    Some decoders hold two copies of the pixels, or four.
    """
    if image.format in ("WEBP", "AVIF"):
        return _LARGE_PIXELS
    is_held_twice = image.format == "TIFF" or image.info.get("progressive")
    return MAX_PIXELS // 2 if is_held_twice and len(image.getbands()) > 1 else MAX_PIXELS


def _flatten(image: Image.Image) -> Image.Image:
    """Convert an image to 8-bit RGB, with any transparency on white."""
    if image.mode.startswith("I"):  # 16 bits, which converting would clip.
        image = image.convert("I").point(lambda value: value / 256)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    white, layer = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    white.paste(layer, mask=layer)
    return white


class PictureProcessor:
    """Resizes as the checkpoint's processor would, and leaves the rest to it."""

    def __init__(self, folder: Path, vision: Vision) -> None:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        self._processor = AutoImageProcessor.from_pretrained(folder, backend="pil", local_files_only=True)
        self._family, self._config = vision

    def lay_out(self, picture: Picture, is_low: bool, name: Name) -> Layout:
        """Return an image's placeholder text, how many tokens each placeholder becomes, and its M-RoPE grid.

        `is_low` means `detail: low`. `name` returns a special token's text for a role such as "image".
        """
        return self._family.lay_out(self._processor, self._config, name, self._fit(picture, is_low))

    def process(self, picture: Picture, is_low: bool) -> Any:
        """Decode, resize and preprocess a picture, and return the vision tower's inputs as numpy arrays."""
        image = picture.decode(self._fit(picture, is_low), self._processor.resample)
        options = {**self._family.options, **(self._family.low_detail_options if is_low else {})}
        return self._processor([[image]], return_tensors="np", do_resize=False, **options)

    def _fit(self, picture: Picture, is_low: bool) -> Size:
        """Return the size that the model resizes a picture to, or raise InvalidRequest if it cannot."""
        try:
            size = self._family.fit(self._processor, self._config, picture.size, is_low)
            if min(size) < 1:
                raise ValueError("it is too narrow.")
        except ValueError as error:
            message = f"This model cannot take an image of that size: {error}"
            raise InvalidRequest(message, param=picture.param) from None
        return size
