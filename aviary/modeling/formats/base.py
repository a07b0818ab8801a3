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
    """The bits that each weight of some modules takes once it is loaded. 0 is plain."""

    modules: re.Pattern[str]
    bits: float

    @classmethod
    def of(cls, patterns: Iterable[str] | None, bits: float) -> "Rule":
        """The tools write names, their ends, globs and regular expressions, with any root before them."""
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

    grain: ClassVar[int] = 128  # Ranks share a matrix's inputs in runs of so many.
    quantizes_embeddings: ClassVar[bool] = False

    rules: tuple[
        Rule, ...
    ] = ()  # The first that matches holds. They size a model; its tensors say how to read it.

    def bits_of(self, module: str) -> float:
        return next((rule.bits for rule in self.rules if rule.modules.match(module)), 0)

    @classmethod
    @abstractmethod
    def parse(cls, settings: Settings) -> Self | None:
        """Return None for a variant that it cannot read."""

    @abstractmethod
    def holds(self, tensors: "TensorStore", part: "OutputRows") -> bool: ...

    @abstractmethod
    def read(
        self, tensors: "TensorStore", parts: "Sequence[OutputRows]", inputs: int, held: range, device: str
    ) -> "tuple[Weight, torch.Tensor | None]":
        """Return the parts' rows for the inputs `held`, and the order of those, if it is not their own."""
