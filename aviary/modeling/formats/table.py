"""The weight formats, as configs name them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Final, NamedTuple, Self

from aviary.modeling.formats.base import EVERY_LAYER, Rule, Settings, WeightFormat

if TYPE_CHECKING:
    import torch

    from aviary.kernels.interface import Weight
    from aviary.modeling.tensors import OutputRows, TensorStore

_FP8_BITS, _FP4_BITS = 8.125, 4.5
_MODELOPT_BITS = dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8"), _FP8_BITS)
_MODELOPT_BITS |= dict.fromkeys(("NVFP4", "W4A16_NVFP4"), _FP4_BITS)
_MODELOPT_BLOCK = (128, 128)  # The block size of FP8_PB_WO, whose config does not give it.

# The values of quant_method that transformers acts on, and the packages that it needs for each, by their
# modules. It would load any other as if it were not quantized.
TRANSFORMERS_METHODS: Final[Mapping[str, Mapping[str, str]]] = {
    **{method: {} for method in ("fp8", "gemma", "gguf", "mxfp4", "mxfp8", "bitnet", "metal")},
    **{
        method: {method: method}
        for method in ("aqlm", "bitsandbytes", "fouroversix", "hqq", "sinq", "torchao")
    },
    "auto-round": {"auto_round": "auto-round"},
    "awq": {"gptqmodel": "gptqmodel"},
    "compressed-tensors": {"compressed_tensors": "compressed-tensors"},
    "eetq": {"kernels": "kernels"},
    "fbgemm_fp8": {"fbgemm_gpu": "fbgemm-gpu"},
    "fp_quant": {"fp_quant": "fp_quant"},
    "gptq": {"optimum": "optimum", "gptqmodel": "gptqmodel"},
    "higgs": {"flute": "flute-kernel", "fast_hadamard_transform": "fast_hadamard_transform"},
    "nvfp4": {"kernels": "kernels"},
    "quanto": {"optimum.quanto": "optimum-quanto"},
    "quark": {"quark": "amd-quark"},
    "spqr": {"spqr_quant": "spqr_quant"},
    "vptq": {"vptq": "vptq"},
}


class Quantization(NamedTuple):
    """The quantization method and settings that a checkpoint declares."""

    method: str
    settings: Settings
    source: str  # The file that declares it.

    @property
    def name(self) -> str:
        """The method with its algorithm, if it names one, for messages."""
        algorithm = self.settings.get("quant_algo")
        return f"{self.method} ({algorithm})" if algorithm else self.method

    @property
    def format_name(self) -> str:
        """The quantization format's short name for users, such as "awq", "fp8" or "nvfp4"."""
        algorithm = str(self.settings.get("quant_algo", "")) if self.method == "modelopt" else ""
        if algorithm == "MIXED_PRECISION":
            return "mixed"
        if algorithm in _MODELOPT_BITS:
            return "nvfp4" if "NVFP4" in algorithm else "fp8"
        return "fp8" if self.method == "fbgemm_fp8" else self.method


def find_quantization(config: Settings, read_file: Callable[[str], Settings]) -> Quantization | None:
    """Return the quantization that config.json or ModelOpt's hf_quant_config.json declares, or None.

    `read_file` returns one of the checkpoint's JSON files by name.
    """
    if (modelopt := read_file("hf_quant_config.json").get("quantization") or {}).get("quant_algo"):
        return Quantization("modelopt", modelopt, "hf_quant_config.json")
    if given := config.get("quantization_config") or config.get("compression_config"):
        given = given if isinstance(given, dict) else {"quant_method": given}
        older = {"quant_algo": "modelopt", "load_in_4bit": "bitsandbytes", "load_in_8bit": "bitsandbytes"}
        unnamed = next((method for key, method in older.items() if given.get(key)), "an unnamed method")
        unnamed = "mlx" if config.get("quantization") == given else unnamed
        return Quantization(str(given.get("quant_method") or unnamed).lower(), given, "config.json")
    if isinstance(given := config.get("quantization"), dict):
        return Quantization("mlx", given, "config.json")
    return None


def _rules(settings: Settings, bits: float) -> tuple[Rule, ...]:
    """Return size-estimate rules: `bits` per weight, but for lm_head and modules that `settings` exclude."""
    return Rule.of(_left_plain(settings), 0), Rule(EVERY_LAYER, bits)


def _left_plain(settings: Settings) -> list[str]:
    """Return the patterns of the modules that are not quantized."""
    keys = ("modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore")
    excluded = [f"re:{name[2:]}" for name in settings.get("dynamic") or () if name.startswith("-:")]
    return [pattern for key in keys for pattern in settings.get(key) or ()] + excluded


@dataclass(frozen=True)
class FourBitGroups(WeightFormat):
    """The base of AWQ and GPTQ: 4-bit codes, with a scale and a zero for each group of inputs."""

    grain = 32
    # Which nibble of a word holds each value, if not in order.
    nibbles: ClassVar[tuple[int, ...] | None] = None
    packs_inputs: ClassVar[bool]  # A word of codes holds eight inputs, and not eight outputs.

    group: int  # The inputs that share a scale, or 0 for all of them.
    zero_offset: int = 0  # This is added to each stored zero point.

    @staticmethod
    def _group_of(settings: Settings) -> int | None:
        """Return the group size (0 for whole rows), or None if the settings are not supported."""
        group = max(settings.get("group_size") or 0, 0)
        # GPTQModel's `dynamic` excludes modules, which stay plain, or gives them settings of their own.
        overrides = (
            own for name, own in (settings.get("dynamic") or {}).items() if not name.startswith("-:")
        )
        is_uniform = all(settings.get(key) == value for own in overrides for key, value in own.items())
        return group if settings.get("bits") == 4 and not group % 32 and is_uniform else None

    def holds(self, tensors: "TensorStore", part: "OutputRows") -> bool:
        """Return whether the linear layer `part` is stored quantized, as a qweight tensor."""
        return part.name("qweight") in tensors

    def read(
        self, tensors: "TensorStore", parts: "Sequence[OutputRows]", inputs: int, held: range, device: str
    ) -> "tuple[Weight, torch.Tensor | None]":
        """Read and stack the AWQ or GPTQ weight rows that `parts` select, for the input columns `held`.

        Also return the permutation to apply to the activations first (act-order), or None.
        """
        from aviary.modeling.formats.grouped import read_grouped

        return read_grouped(tensors, self, parts, inputs, held, device)


class Awq(FourBitGroups):
    nibbles, packs_inputs = (0, 4, 1, 5, 2, 6, 3, 7), False

    @classmethod
    def parse(cls, settings: Settings) -> Self | None:
        """Build the format from an AWQ config, or return None unless it is 4-bit GEMM with zero points."""
        is_plain = str(settings.get("version", "gemm")).lower() == "gemm" and settings.get("zero_point", True)
        return (
            cls(group, rules=_rules(settings, 4.5))
            if is_plain and (group := cls._group_of(settings)) is not None
            else None
        )


class Gptq(FourBitGroups):
    packs_inputs = True

    @classmethod
    def parse(cls, settings: Settings) -> Self | None:
        """Build the format from a GPTQ config, or return None unless it is uniformly 4-bit, v1 or v2."""
        offset = {"gptq": 1, "gptq_v2": 0}.get(str(settings.get("checkpoint_format", "gptq")).lower())
        return (
            None
            if offset is None or (group := cls._group_of(settings)) is None
            else cls(group, offset, rules=_rules(settings, 4.5))
        )


@dataclass(frozen=True)
class ScaledCodes(WeightFormat):
    """A format that stores codes with separate scales, whose variants are told apart by tensor names."""

    block: tuple[int, int] | None = None  # The outputs and inputs that share a scale, if the config says.

    def holds(self, tensors: "TensorStore", part: "OutputRows") -> bool:
        """Return whether the linear layer `part` is stored quantized, with a tensor of scales."""
        return any(part.name(field) in tensors for field in ("weight_scale", "weight_scale_inv", "scales"))

    def read(
        self, tensors: "TensorStore", parts: "Sequence[OutputRows]", inputs: int, held: range, device: str
    ) -> "tuple[Weight, torch.Tensor | None]":
        """Read and stack the FP8, FP4 or integer weight rows that `parts` select, for the columns `held`.

        Also return the permutation to apply to the activations first (act-order), or None.
        """
        from aviary.modeling.formats.scaled import read_scaled

        return read_scaled(tensors, self.block, parts, inputs, held, device)


class Fp8(ScaledCodes):
    @classmethod
    def parse(cls, settings: Settings) -> Self | None:
        """Build the format from an FP8 config, or return None unless it is E4M3."""
        block = settings.get("weight_block_size")
        return (
            cls(block and tuple(block), rules=_rules(settings, _FP8_BITS))
            if "e4m3" in settings.get("fmt", "e4m3")
            else None
        )


class Mxfp4(ScaledCodes):
    @classmethod
    def parse(cls, settings: Settings) -> Self:
        """Return the MXFP4 format, ignoring `settings`. Only the experts are quantized."""
        return cls(rules=(Rule.of(["experts"], 4.25),))


class ModelOpt(ScaledCodes):
    @classmethod
    def parse(cls, settings: Settings) -> Self | None:
        """Build the format from a ModelOpt config, or return None if it has an unsupported algorithm."""
        if (algorithm := settings.get("quant_algo")) != "MIXED_PRECISION":
            return (
                cls(_MODELOPT_BLOCK, rules=_rules(settings, _MODELOPT_BITS[algorithm]))
                if algorithm in _MODELOPT_BITS
                else None
            )
        modules: dict[str, list[str]] = {}
        for module, own in settings.get("quantized_layers", {}).items():
            if ".experts." not in module or ".experts.0." in module:  # One expert stands for all.
                modules.setdefault(own.get("quant_algo"), []).append(module)
        if modules.keys() - _MODELOPT_BITS.keys():
            return None
        rules = tuple(Rule.of(names, _MODELOPT_BITS[name]) for name, names in modules.items())
        return cls(_MODELOPT_BLOCK, rules=rules)


class CompressedTensors(ScaledCodes):
    @classmethod
    def parse(cls, settings: Settings) -> Self | None:
        """Build the format from a compressed-tensors config, or return None if it is unsupported.

        That is so for sparse or Marlin 2:4 weights, rotated activations, and widths other than 4 or 8 bits.
        """
        is_dense = (settings.get("sparsity_config") or {}).get("format", "dense") == "dense"
        transforms = ((settings.get("transform_config") or {}).get("config_groups") or {}).values()
        # A rotation of the weights is in them already. One of the activations would have to be run.
        is_fused = all(use["location"].startswith("weight_") for each in transforms for use in each["apply"])
        if not is_dense or not is_fused or settings.get("format") == "marlin-24":
            return None
        rules, block = [Rule.of(_left_plain(settings), 0)], None
        for group in sorted(
            (settings.get("config_groups") or {}).values(), key=lambda each: "Linear" in each["targets"]
        ):
            if not (weights := group.get("weights")):
                continue
            if (bits := weights["num_bits"]) not in (4, 8):
                return None
            header = (
                8 if (bits, weights["type"]) == (4, "float") else 16 if weights.get("symmetric", True) else 32
            )
            bits += (
                header / min(weights.get("group_size") or 128, 128)
                if weights.get("strategy") != "channel"
                else header / 128
            )
            rules.append(
                Rule(EVERY_LAYER, bits) if "Linear" in group["targets"] else Rule.of(group["targets"], bits)
            )
            block = weights.get("block_structure") or block
        return cls(block and tuple(block), rules=tuple(rules))


@dataclass(frozen=True)
class Gguf(WeightFormat):
    """A GGUF file's quantization, from the settings that aviary/weights/gguf writes beside the file."""

    quantizes_embeddings = True

    # Each quantized tensor's bits for a weight: by the file's names, and in a spec by ours.
    bits: Mapping[str, float]

    @classmethod
    def parse(cls, settings: Settings) -> Self | None:
        """Build the GGUF format from `settings["bits"]`, each tensor's bits per weight, or return None."""
        return cls(settings["bits"]) if isinstance(settings.get("bits"), dict) else None

    def bits_of(self, module: str) -> float:
        """Return the bits of each of a module's weights, or 0 if it is not quantized."""
        return self.bits.get(f"{module.removeprefix('model.')}.weight", 0)

    def holds(self, tensors: "TensorStore", part: "OutputRows") -> bool:
        """Return True: every projection of a GGUF file is read through this format."""
        return True

    def read(
        self, tensors: "TensorStore", parts: "Sequence[OutputRows]", inputs: int, held: range, device: str
    ) -> "tuple[Weight, None]":
        """Read and stack the GGUF weight rows that `parts` select, for the input columns `held`.

        The second result, a permutation of the activations in other formats, is always None.
        """
        from aviary.modeling.formats.gguf import read_gguf

        return read_gguf(tensors, parts, inputs, held), None


# The native formats, by quant_method.
FORMATS: Final[Mapping[str, type[WeightFormat]]] = {
    "awq": Awq,
    "gptq": Gptq,
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "mxfp4": Mxfp4,
    "modelopt": ModelOpt,
    "compressed-tensors": CompressedTensors,
    "gguf": Gguf,
}


def parse_format(given: Quantization) -> WeightFormat | None:
    """Return the `WeightFormat` that reads a quantization natively, or None if it is not supported."""
    return FORMATS[given.method].parse(given.settings) if given.method in FORMATS else None
