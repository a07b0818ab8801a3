"""What a checkpoint is: its config, tokenizer settings, template, weight format and tensors.

Only the tensors need torch, so checks are quick. Each file is read when it is first asked for.
"""

from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aviary.errors import SetupError
from aviary.modeling import chat_templates
from aviary.modeling.families.table import family_of, language_config
from aviary.modeling.formats.table import Quantization, find_quantization
from aviary.weights.snapshot import GGUF_INDEX, read_json, tensor_names

if TYPE_CHECKING:
    from aviary.modeling.tensors import TensorStore


class Checkpoint:
    """A local model folder, whose files are read on first use."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def settings(self, name: str, *, required: bool = False) -> dict[str, Any]:
        """Read the JSON object in the file `name`. A missing file reads as empty, unless `required`."""
        path = self.folder / name
        if not isinstance(given := read_json(path) if required or path.is_file() else {}, dict):
            raise SetupError(f"{path} must hold a JSON object.")
        return given

    @cached_property
    def config(self) -> dict[str, Any]:
        """The language model's part of config.json, with defaults added and keys renamed to Llama's.

        Only the model families that Aviary implements itself get defaults and renamed keys.
        """
        return language_config(self.settings("config.json", required=True))

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return self.settings("generation_config.json")

    @cached_property
    def tokenizer_config(self) -> dict[str, Any]:
        return self.settings("tokenizer_config.json")

    @property
    def tokens(self) -> object:
        """The vocabulary in tokenizer.json, or None without one. It is for comparing two checkpoints."""
        return self.settings("tokenizer.json").get("model", {}).get("vocab")

    @cached_property
    def chat_template(self) -> Any:
        """The chat template's text, a list of named templates, or None.

        For Mistral's and DeepSeek V3.2's checkpoints that have none, it is one of Aviary's own.
        """
        if (path := self.folder / "chat_template.jinja").is_file():
            return path.read_text(encoding="utf-8")
        for name in ("tokenizer_config.json", "chat_template.json"):
            if template := self.settings(name).get("chat_template"):
                return template
        if version := self.settings("tekken.json").get("config", {}).get("version"):
            return chat_templates.mistral_template(version)
        return chat_templates.BY_MODEL_TYPE.get(self.settings("config.json").get("model_type", ""))

    @property
    def is_embedding_model(self) -> bool:
        """Whether sentence-transformers saved the folder, which then has a modules.json."""
        return (self.folder / "modules.json").is_file()

    @property
    def is_classifier(self) -> bool:
        """Whether the checkpoint has a sequence classification head."""
        return any(
            kind.endswith("ForSequenceClassification") for kind in self.config.get("architectures", ())
        )

    @cached_property
    def quantization(self) -> Quantization | None:
        """The quantization that the checkpoint declares, or None."""
        return find_quantization(self.config, self.settings)

    @property
    def weight_format(self) -> str:
        """The name of the weights' quantization format, or "plain"."""
        return self.quantization.format_name if self.quantization else "plain"

    @property
    def tensor_names(self) -> set[str] | None:
        """The tensors' names, or None if they are unknown until the weights are downloaded."""
        return tensor_names(self.folder)

    @property
    def is_gguf(self) -> bool:
        return (self.folder / GGUF_INDEX).is_file()

    @cached_property
    def tensors(self) -> "TensorStore":
        """Open the checkpoint's weights, whether they are safetensors or GGUF."""
        from aviary.modeling.tensors import TensorStore

        if self.is_gguf:
            from aviary.modeling.formats.gguf import GgufStore
            from aviary.modeling.gguf_names import find_views
            from aviary.modeling.spec import read_spec

            return GgufStore(self.folder, partial(find_views, read_spec(self)))
        family = family_of(self.settings("config.json"))
        return TensorStore(self.folder, aliases=family.aliases if family else {})
