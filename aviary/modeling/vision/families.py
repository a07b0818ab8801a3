"""How each family writes an image into a prompt. It needs no torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from aviary.modeling.checkpoint import Checkpoint

Config = Mapping[str, Any]
Name = Callable[[str], str]  # The text of the token whose id one of the config's keys gives.


class Layout(NamedTuple):
    text: str  # What takes the place of the template's placeholder.
    grid: tuple[int, int] = (1, 1)


def _idefics(config: Config, name: Name, processed: Config) -> Layout:
    vision, edge = config["vision_config"], "<fake_token_around_image>"
    tile = name("image") * (vision["image_size"] // vision["patch_size"] // config["scale_factor"]) ** 2
    rows, columns = (range(1, int(processed[key][0][0]) + 1) for key in ("rows", "cols"))
    tiles = "".join(
        "".join(f"{edge}<row_{row}_col_{column}>{tile}" for column in columns) + "\n" for row in rows
    )
    return Layout(tiles + "\n" * bool(tiles) + f"{edge}<global-img>{tile}{edge}")


def _qwen(config: Config, name: Name, processed: Config) -> Layout:
    _, rows, columns = (
        int(size) // config["vision_config"].get("spatial_merge_size", 2)
        for size in processed["image_grid_thw"][0]
    )
    return Layout(name("image") * (rows * columns), (rows, columns))


def _gemma3(config: Config, name: Name, _: Config) -> Layout:
    return Layout(
        f"\n\n{name('boi')}{name('image') * config.get('mm_tokens_per_image', 256)}{name('eoi')}\n\n"
    )


def _gemma4(_: Config, name: Name, processed: Config) -> Layout:
    return Layout(name("boi") + name("image") * int(processed["num_soft_tokens_per_image"][0]) + name("eoi"))


def _mistral(config: Config, name: Name, processed: Config) -> Layout:
    rows, columns = (int(size) // _merged_patch(config) for size in processed["image_sizes"][0])
    return Layout("[IMG_BREAK]".join([name("image") * columns] * rows) + "[IMG_END]")


def _merged_patch(config: Config) -> int:
    return int(config["vision_config"]["patch_size"] * config.get("spatial_merge_size", 2))


@dataclass(frozen=True, slots=True)
class VisionFamily:
    lay_out: Callable[[Config, Name, Config], Layout]
    placeholder: str = "image"  # The token that a chat template writes for an image.
    around: tuple[str, ...] = ()  # And those that it writes before and after that.
    options: Callable[[Config], Config] = lambda _: {}  # For the image processor.
    axes: Literal["runs", "interleaved", None] = None  # How RoPE's frequencies go to time, rows and columns.
    sees_ahead: Literal["all", "windowed", None] = (
        None  # The layers in which an image's tokens all see each other.
    )


_IDEFICS = VisionFamily(_idefics, options=lambda _: {"return_row_col_info": True})
_QWEN2, _QWEN3 = (
    VisionFamily(_qwen, around=("vision_start", "vision_end"), axes=axes) for axes in ("runs", "interleaved")
)
_FAMILIES = {
    **dict.fromkeys(("idefics3", "smolvlm"), _IDEFICS),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), _QWEN2),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN3),
    "gemma3": VisionFamily(_gemma3, "boi", options=lambda _: {"do_pan_and_scan": False}, sees_ahead="all"),
    "gemma4": VisionFamily(_gemma4, sees_ahead="windowed"),
    "mistral3": VisionFamily(_mistral, options=lambda config: {"patch_size": _merged_patch(config)}),
}
_GEMMA_TOKENS = 1120  # The most that an image can take.


class Vision(NamedTuple):
    family: VisionFamily
    config: Config  # The whole of config.json.

    def token(self, role: str) -> int:
        return int(self.config.get(f"{role}_token_id") or self.config[f"{role}_token_index"])

    @property
    def whole_tokens(self) -> int:
        """The most tokens that have to be computed in one step."""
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
        """How many vectors each token has: its embedding, and one to add after each of some first layers."""
        return 1 + len(self.config["vision_config"].get("deepstack_visual_indexes") or ())

    @property
    def parameters(self) -> int:
        """An estimate."""
        vision = self.config["vision_config"]
        return int(
            12
            * vision.get("embed_dim", vision.get("hidden_size", 1152)) ** 2
            * vision.get("depth", vision.get("num_hidden_layers", 12))
        )


def read_vision(checkpoint: Checkpoint) -> Vision | None:
    config = checkpoint.settings("config.json")
    has_processor = checkpoint.settings(
        "preprocessor_config.json"
    ) or "image_processor" in checkpoint.settings("processor_config.json")
    family = _FAMILIES.get(config.get("model_type", ""))
    return Vision(family, config) if family and has_processor and config.get("vision_config") else None
