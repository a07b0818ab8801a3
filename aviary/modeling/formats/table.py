"""The weight formats. Recognising one needs only the config; reading one needs torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Final, NamedTuple, Self

if TYPE_CHECKING:
    import torch

    from aviary.kernels.quantize import Grouped
    from aviary.modeling.tensors import OutputRows, TensorStore

Settings = Mapping[str, Any]

# The values of quant_method that transformers acts on. It would load any other as if it were not quantized.
TRANSFORMERS_METHODS: Final = frozenset(
    """aqlm auto-round awq bitnet bitsandbytes compressed-tensors eetq fbgemm_fp8 fouroversix fp8 fp_quant
    gemma gguf gptq higgs hqq metal mxfp4 mxfp8 nvfp4 quanto quark sinq spqr torchao vptq""".split()  # noqa: SIM905
)


class Quantization(NamedTuple):
    """What a checkpoint says of itself."""

    method: str
    settings: Settings
    source: str  # The file that says so.

    @property
    def name(self) -> str:
        algorithm = self.settings.get("quant_algo")
        return f"{self.method} ({algorithm})" if algorithm else self.method


def find_quantization(config: Settings, read_file: Callable[[str], Settings]) -> Quantization | None:
    """Each tool has its own place to say it."""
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


class WeightFormat(ABC):
    """How the matrices of a checkpoint's layers are stored. Any one of them may be left plain."""

    bits: ClassVar[float]  # For each weight, once it is loaded.
    grain: ClassVar[int]  # Ranks share a matrix's inputs in runs of so many.

    @classmethod
    @abstractmethod
    def parse(cls, settings: Settings) -> Self | None:
        """Return None for a variant that it cannot read."""

    @abstractmethod
    def holds(self, tensors: "TensorStore", module: str) -> bool: ...

    @abstractmethod
    def read(
        self, tensors: "TensorStore", parts: "Sequence[OutputRows]", inputs: int, held: range, device: str
    ) -> "tuple[torch.Tensor | Grouped, torch.Tensor | None]":
        """Return the parts' rows for the inputs `held`, and the order of those, if it is not their own."""


@dataclass(frozen=True)
class FourBitGroups(WeightFormat):
    bits, grain = 4.5, 32
    nibbles: ClassVar[tuple[int, ...] | None] = None  # Which of a word holds each value, if not in order.
    packs_inputs: ClassVar[bool]  # A word of codes holds eight inputs, and not eight outputs.

    group: int  # 0 is all of a matrix's inputs.
    zero_offset: int = 0  # Each zero is stored less this.

    @staticmethod
    def _group_of(settings: Settings) -> int | None:
        group = max(settings.get("group_size") or 0, 0)
        return group if settings.get("bits") == 4 and not group % 32 and not settings.get("dynamic") else None

    def holds(self, tensors: "TensorStore", module: str) -> bool:
        return f"{module}.qweight" in tensors

    def read(
        self, tensors: "TensorStore", parts: "Sequence[OutputRows]", inputs: int, held: range, device: str
    ) -> "tuple[Grouped, torch.Tensor | None]":
        from aviary.modeling.formats.grouped import read_grouped

        return read_grouped(tensors, self, parts, inputs, held, device)


class Awq(FourBitGroups):
    nibbles, packs_inputs = (0, 4, 1, 5, 2, 6, 3, 7), False

    @classmethod
    def parse(cls, settings: Settings) -> Self | None:
        is_plain = str(settings.get("version", "gemm")).lower() == "gemm" and settings.get("zero_point", True)
        return cls(group) if is_plain and (group := cls._group_of(settings)) is not None else None


class Gptq(FourBitGroups):
    packs_inputs = True

    @classmethod
    def parse(cls, settings: Settings) -> Self | None:
        offset = {"gptq": 1, "gptq_v2": 0}.get(str(settings.get("checkpoint_format", "gptq")).lower())
        return None if offset is None or (group := cls._group_of(settings)) is None else cls(group, offset)


# By quant_method.
FORMATS: Final[Mapping[str, type[WeightFormat]]] = {"awq": Awq, "gptq": Gptq}
