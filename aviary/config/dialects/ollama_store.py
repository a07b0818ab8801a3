"""Finds models in the folder where Ollama keeps them. Nothing there is changed."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from aviary.config.document import MAX_BYTES
from aviary.errors import SetupError
from aviary.files import read_text

Value = TypeVar("Value")

_DEFAULT_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")
_REGISTRY, _LIBRARY = "registry.ollama.ai", "library"
_PART = r"\w[\w.-]{0,200}"
_NAME = re.compile(
    rf"(?:(?:(?P<host>{_PART})/)?(?P<owner>{_PART})/)?(?P<model>{_PART})(?::(?P<tag>{_PART}))?"
)
_LAYER = "application/vnd.ollama.image."


class Instruction(NamedTuple):
    """A line of a Modelfile, or the layer of a stored model that it became."""

    command: str
    argument: str  # A PARAMETER's name.
    value: Any
    line: int = 1

    @property
    def title(self) -> str:
        """The instruction's name in messages, such as "PARAMETER top_k"."""
        return f"{self.command} {self.argument}".strip()


class _Layer(BaseModel):
    media_type: str = Field(alias="mediaType")
    digest: Annotated[str, Field(pattern="^sha256[:-][0-9a-f]{64}$")]


class _Manifest(BaseModel):
    layers: list[_Layer] | None = None


def find_manifest(name: str) -> Path | None:
    """Return the manifest's path for a name such as llama3.2:3b, or None if Ollama's store lacks it."""
    if not (found := _NAME.fullmatch(name)):
        return None
    parts = found["host"] or _REGISTRY, found["owner"] or _LIBRARY, found["model"], found["tag"] or "latest"
    for store in [os.environ["OLLAMA_MODELS"]] if os.environ.get("OLLAMA_MODELS") else _DEFAULT_STORES:
        with suppress(OSError):  # The system's store may be another user's.
            if (manifest := Path(store, "manifests", *parts).expanduser()).is_file():
                return manifest.absolute()
    return None


def list_store(folder: Path) -> dict[str, Path]:
    """Return the manifest paths of an Ollama store's models by name. Empty if the folder is no store."""
    manifests = sorted(folder.absolute().glob("manifests/*/*/*/[!.]*")) if (folder / "blobs").is_dir() else []
    names = ("{}/{}/{}:{}".format(*manifest.parts[-4:]) for manifest in manifests)
    short = (name.removeprefix(f"{_REGISTRY}/").removeprefix(f"{_LIBRARY}/") for name in names)
    return dict(zip(short, manifests, strict=True))


def read_manifest(manifest: Path) -> list[Instruction]:
    """Read a pulled Ollama model's layers as Modelfile instructions, beginning with its weights' FROM."""
    instructions: list[Instruction] = []
    for layer in _read_json(manifest, _Manifest).layers or ():
        blob = manifest.parents[4] / "blobs" / layer.digest.replace(":", "-")
        match kind := layer.media_type.removeprefix(_LAYER):
            case "model" if blob.is_file():
                instructions.insert(0, Instruction("FROM", "", str(blob)))
            case "model":
                raise SetupError(f"{blob}: this file of {manifest} is missing. Run `ollama pull` again.")
            case "template" | "system":
                instructions.append(Instruction(kind.upper(), "", read_text(blob, MAX_BYTES)))
            case "params":
                for name, given in _read_json(blob, dict[str, Any]).items():
                    values = given if isinstance(given, list) else [given]
                    instructions += [Instruction("PARAMETER", name, value) for value in values]
            case "adapter" | "projector" | "messages" | "draft":
                instructions.append(Instruction(kind.upper().removesuffix("S"), "", str(blob)))
    if not instructions or instructions[0].command != "FROM":
        raise SetupError(f"{manifest}: it has no GGUF file. For a model in Ollama's cloud, use `remote`.")
    return instructions


def _read_json(path: Path, kind: type[Value]) -> Value:
    """Read a JSON file of the store, and validate it as `kind`. Raise SetupError if it is damaged."""
    try:
        return TypeAdapter(kind).validate_json(read_text(path, MAX_BYTES))
    except ValidationError:
        raise SetupError(
            f"{path}: this file of Ollama's store is damaged. Run `ollama pull` again."
        ) from None
