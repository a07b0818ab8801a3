"""The size to which each family's image processor brings an image, worked out without its pixels.

Each function takes the processor, the model's config, the upright size, and whether `detail` is low.
transformers' modules are imported late, because they take seconds to load.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

LOW_DETAIL_EDGE = 512  # The same as OpenAI's `detail: low`.
GEMMA4_LOW_TOKENS = 70  # The fewest tokens for an image that Gemma 4 was trained with.

Config = Mapping[str, Any]


class Size(NamedTuple):
    width: int
    height: int


def merged_patch(config: Config) -> int:
    """Return the side, in pixels, of the square of an image that one Pixtral image token covers."""
    return int(config["vision_config"]["patch_size"] * config.get("spatial_merge_size", 2))


def _blank(size: Size) -> Any:
    """Return an array of an image's shape that takes no memory."""
    return np.broadcast_to(np.uint8(0), (3, size.height, size.width))


def fit_fixed(processor: Any, _config: Config, _size: Size, _is_low: bool) -> Size:
    """Return the one size to which the processor resizes every image."""
    return Size(processor.size["width"], processor.size["height"])


def fit_idefics(processor: Any, config: Config, size: Size, is_low: bool) -> Size:
    """Return the size to which Idefics3's image processor resizes an image."""
    from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

    if not (edge := (processor.max_image_size if is_low else processor.size).get("longest_edge")):
        return fit_fixed(processor, config, size, is_low)
    return Size(*get_resize_output_image_size(_blank(size), edge)[::-1])


def fit_qwen(processor: Any, config: Config, size: Size, is_low: bool) -> Size:
    """Return the size to which Qwen-VL's image processor resizes an image."""
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    # These are areas.
    min_pixels, max_pixels = processor.size["shortest_edge"], processor.size["longest_edge"]
    max_pixels = min(max_pixels, LOW_DETAIL_EDGE**2) if is_low else max_pixels
    factor = processor.patch_size * processor.merge_size
    return Size(*smart_resize(size.height, size.width, factor, min(min_pixels, max_pixels), max_pixels)[::-1])


def fit_gemma4(processor: Any, _: Config, size: Size, is_low: bool) -> Size:
    """Return the size to which Gemma 4's image processor resizes an image."""
    from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

    pooling = processor.pooling_kernel_size
    patches = (GEMMA4_LOW_TOKENS if is_low else processor.max_soft_tokens) * pooling**2
    return Size(
        *get_aspect_ratio_preserving_size(size.height, size.width, processor.patch_size, patches, pooling)[
            ::-1
        ]
    )


def fit_mistral(processor: Any, config: Config, size: Size, is_low: bool) -> Size:
    """Return the size to which Pixtral's image processor resizes an image."""
    from transformers.image_utils import ChannelDimension
    from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size

    edges = [processor.size.get("longest_edge") or processor.size[side] for side in ("height", "width")]
    edges = [min(edge, LOW_DETAIL_EDGE) for edge in edges] if is_low else edges
    patch = merged_patch(config)
    height, width = get_resize_output_image_size(_blank(size), edges, patch, ChannelDimension.FIRST)
    # transformers' tower fails on an image of a single token.
    return Size(2 * patch, 2 * patch) if height == width == patch else Size(width, height)
