"""What a weight format is. Recognising one needs only the config; reading one needs torch."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import translate
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

if TYPE_CHECKING:
    import torch

    from aviary.kernels.interface import Weight
    from aviary.modeling.tensors import OutputRows, TensorStore

Settings = Mapping[str, Any]


class Rule(NamedTuple):
    """How many bits a loaded weight takes, in the modules that match a pattern. 0 means unquantized."""

    modules: re.Pattern[str]
    bits: float

    @classmethod
    def of(cls, patterns: Iterable[str] | None, bits: float) -> "Rule":
        """Build a rule that says that the modules which match `patterns` take `bits` per weight.

        A pattern is a quantization config's module name, suffix or glob, or a regular expression after "re:".
        """
        choices = []
        for pattern in patterns or ():
            if pattern.startswith("re:"):
                choices.append(pattern[3:])
            else:
                own = translate(re.sub(r"^((model|language_model|backbone)\.)+", "", pattern)).removesuffix(
                    r"\Z"
                )
                choices.append(rf"(.*\.)?{own}(\.|$)")
        return cls(re.compile("|".join(f"(?:{choice})" for choice in choices) or "(?!)"), bits)


EVERY_LAYER = re.compile(r"(?!lm_head)")


@dataclass(frozen=True, kw_only=True)
class WeightFormat(ABC):
    """How the matrices of a checkpoint are stored. Any one of them may be left plain."""

    grain: ClassVar[int] = 128  # A matrix's inputs are sharded in multiples of this.
    quantizes_embeddings: ClassVar[bool] = False

    # The first rule that matches applies. Rules only estimate sizes: the tensors say how to read them.
    rules: tuple[Rule, ...] = ()

    def bits_of(self, module: str) -> float:
        """Return the bits that each of a module's weights takes, or 0 if it is not quantized."""
        return next((rule.bits for rule in self.rules if rule.modules.match(module)), 0)

    @classmethod
    @abstractmethod
    def parse(cls, settings: Settings) -> Self | None:
        """Build the format from a `quantization_config`, or return None for an unsupported variant."""

    @abstractmethod
    def holds(self, tensors: "TensorStore", part: "OutputRows") -> bool:
        """Return whether the checkpoint stores the linear layer `part` quantized in this format."""

    @abstractmethod
    def read(
        self, tensors: "TensorStore", parts: "Sequence[OutputRows]", inputs: int, held: range, device: str
    ) -> "tuple[Weight, torch.Tensor | None]":
        """Read and stack the projections `parts`, still quantized, keeping only the input columns `held`.

        Also return the permutation that the inputs need, or None if they keep their order.
        """
