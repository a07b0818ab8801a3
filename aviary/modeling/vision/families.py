"""How each family writes an image into a prompt. It needs no torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import ceil
from typing import Any, Literal, NamedTuple

from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.vision import sizes
from aviary.modeling.vision.sizes import Config, Size

Name = Callable[[str], str]  # The text of the token whose id one of the config's keys gives.


class Layout(NamedTuple):
    """How one image is written into a prompt."""

    text: str  # What takes the place of the template's placeholder. Each image token in it stands for a run.
    run: int  # How many tokens each run has.
    grid: tuple[int, int] = (1, 1)  # The rows and columns of its tokens, for M-RoPE.


def _idefics(processor: Any, config: Config, name: Name, size: Size) -> Layout:
    """Return Idefics3's placeholder text for an image, and the number of tokens for each tile.

    The text has any tiles with their row and column marks, and then the whole image.
    """
    vision, edge, tile = config["vision_config"], "<fake_token_around_image>", name("image")
    rows, columns = _count_tiles(size, processor.max_image_size["longest_edge"])
    tiles = ""
    if processor.do_image_splitting and rows * columns > 1:
        for row in range(1, rows + 1):
            tiles += (
                "".join(f"{edge}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1)) + "\n"
            )
        tiles += "\n"
    run = (vision["image_size"] // vision["patch_size"] // config["scale_factor"]) ** 2
    return Layout(f"{tiles}{edge}<global-img>{tile}{edge}", run)


def _count_tiles(size: Size, tile: int) -> tuple[int, int]:
    """Return the rows and columns of tiles that Idefics3 cuts an image into, each `tile` pixels square."""
    along, aspect = ceil(max(size) / tile), size.width / size.height
    if aspect >= 1:
        return ceil(int(along * tile / aspect) / tile), along
    return along, ceil(int(along * tile * aspect) / tile)


def _qwen(processor: Any, _: Config, name: Name, size: Size) -> Layout:
    """Return Qwen-VL's placeholder for an image, its token count (one per merged patch) and M-RoPE grid."""
    columns, rows = (side // (processor.patch_size * processor.merge_size) for side in size)
    return Layout(name("image"), rows * columns, (rows, columns))


def _gemma3(_processor: Any, config: Config, name: Name, _size: Size) -> Layout:
    """Return Gemma 3's placeholder text for an image, and its fixed number of image tokens."""
    return Layout(
        f"\n\n{name('boi')}{name('image')}{name('eoi')}\n\n", config.get("mm_tokens_per_image", 256)
    )


def _gemma4(processor: Any, _: Config, name: Name, size: Size) -> Layout:
    """Return Gemma 4's placeholder text for an image, and its token count: one for each pooled patch."""
    run = size.width * size.height // (processor.patch_size * processor.pooling_kernel_size) ** 2
    return Layout(name("boi") + name("image") + name("eoi"), run)


def _mistral(_: Any, config: Config, name: Name, size: Size) -> Layout:
    """Return Pixtral's placeholder text for an image, one per row of patches, and the tokens in a row."""
    columns, rows = (side // sizes.merged_patch(config) for side in size)
    return Layout("[IMG_BREAK]".join([name("image")] * rows) + "[IMG_END]", columns)


@dataclass(frozen=True, slots=True)
class VisionFamily:
    """How one family of vision models sizes an image, writes it into a prompt, and attends to it."""

    fit: Callable[[Any, Config, Size, bool], Size]
    lay_out: Callable[[Any, Config, Name, Size], Layout]  # For the processor, and the size that `fit` gave.
    placeholder: str = "image"  # The token that a chat template writes for an image.
    around: tuple[str, ...] = ()  # The tokens that the template writes before and after the placeholder.
    options: Config = field(default_factory=dict)  # For the image processor.
    low_detail_options: Config = field(default_factory=dict)
    axes: Literal["runs", "interleaved", None] = None  # How RoPE's frequencies go to time, rows and columns.
    # The layers in which an image's tokens all see each other.
    sees_ahead: Literal["all", "windowed", None] = None


_QWEN2, _QWEN3 = (
    VisionFamily(sizes.fit_qwen, _qwen, around=("vision_start", "vision_end"), axes=axes)
    for axes in ("runs", "interleaved")
)
_FAMILIES = {
    **dict.fromkeys(("idefics3", "smolvlm"), VisionFamily(sizes.fit_idefics, _idefics)),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), _QWEN2),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN3),
    "gemma3": VisionFamily(
        sizes.fit_fixed, _gemma3, "boi", options={"do_pan_and_scan": False}, sees_ahead="all"
    ),
    "gemma4": VisionFamily(
        sizes.fit_gemma4,
        _gemma4,
        low_detail_options={"max_soft_tokens": sizes.GEMMA4_LOW_TOKENS},
        sees_ahead="windowed",
    ),
    "mistral3": VisionFamily(sizes.fit_mistral, _mistral),
}
_GEMMA_TOKENS = 1120  # The most tokens that a Gemma image can take.


class Vision(NamedTuple):
    """A checkpoint's vision family, with its config."""

    family: VisionFamily
    config: Config  # The whole of config.json.

    def token(self, role: str) -> int:
        """Return the id of the special token for a role, such as "image"."""
        return int(self.config.get(f"{role}_token_id") or self.config[f"{role}_token_index"])

    @property
    def whole_tokens(self) -> int:
        """The most tokens of an image that attend bidirectionally, and so must be in one step.

        It is 0 if image tokens attend causally.
        """
        is_causal = self.family.sees_ahead == "windowed" and not self.config["text_config"].get(
            "use_bidirectional_attention"
        )
        return (
            int(self.config.get("mm_tokens_per_image", _GEMMA_TOKENS))
            if self.family.sees_ahead and not is_causal
            else 0
        )

    @property
    def depth(self) -> int:
        """The number of feature vectors for each image token: its embedding, and one per DeepStack layer."""
        return 1 + len(self.config["vision_config"].get("deepstack_visual_indexes") or ())

    @property
    def parameters(self) -> int:
        """An estimate of the vision tower's parameter count."""
        vision = self.config["vision_config"]
        return int(
            12
            * vision.get("embed_dim", vision.get("hidden_size", 1152)) ** 2
            * vision.get("depth", vision.get("num_hidden_layers", 12))
        )


def read_vision(checkpoint: Checkpoint) -> Vision | None:
    """Return the checkpoint's vision family and config, or None without a known family and a processor."""
    config = checkpoint.settings("config.json")
    has_processor = checkpoint.settings(
        "preprocessor_config.json"
    ) or "image_processor" in checkpoint.settings("processor_config.json")
    family = _FAMILIES.get(config.get("model_type", ""))
    return Vision(family, config) if family and has_processor and config.get("vision_config") else None
