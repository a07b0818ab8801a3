"""Which files make a checkpoint, and whether a folder has them whole."""

import hashlib
import json
import zipfile
from collections.abc import Callable, Container, Iterable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

from aviary.errors import SetupError

# Takes the amount done and the total, which is 0 if a mirror gives none.
Progress = Callable[[int, int], None]

GGUF_INDEX = "model.gguf.index.json"
_TOKENIZERS = (
    ("tokenizer.json",),
    ("tokenizer.model",),
    ("spiece.model",),
    ("tekken.json",),
    ("tiktoken.model",),
    ("vocab.txt",),
    ("vocab.json", "merges.txt"),
)


class Layout(NamedTuple):
    """The files that make up one kind of checkpoint, such as a model or a LoRA adapter."""

    config: str
    metadata: tuple[str, ...]  # Patterns for the other small files.
    weights: tuple[str, ...]  # Where the weights or their index may be, the best first.
    has_tokenizer: bool


MODEL = Layout(
    "config.json",
    (
        "generation_config.json",
        "hf_quant_config.json",
        "tokenizer*",
        "special_tokens_map.json",
        "added_tokens.json",
        "chat_template.jinja",
        "chat_template.json",
        "tekken.json",
        "tiktoken.model",
        "additional_chat_templates/*.jinja",
        "vocab.*",
        "merges.txt",
        "spiece.model",
        "modules.json",
        "sentence_bert_config.json",
        "config_sentence_transformers.json",
        "[0-9]_*/config.json",
        "[0-9]_Dense/model.safetensors",
        "preprocessor_config.json",
        "processor_config.json",
        "normalizer.json",
        "*.py",  # Run only with trust_remote_code.
        "model.safetensors.index.json",
        "pytorch_model.bin.index.json",
    ),
    (
        "model.safetensors.index.json",
        "model.safetensors",
        "pytorch_model.bin.index.json",
        "pytorch_model.bin",
        GGUF_INDEX,
    ),
    has_tokenizer=True,
)
ADAPTER = Layout(
    "adapter_config.json",
    ("chat_template.jinja", "tokenizer_config.json"),
    ("adapter_model.safetensors", "adapter_model.bin"),
    has_tokenizer=False,
)
CONFIG = MODEL._replace(
    metadata=("hf_quant_config.json", "modules.json", "*.index.json"), has_tokenizer=False
)


def metadata_names(names: Iterable[str], layout: Layout) -> list[str]:
    """Return those file `names` that `layout` lists as config, tokenizer or other non-weight files."""
    wanted = (layout.config, *layout.metadata)
    return [name for name in names if _is_inside(name) and any(fnmatch(name, pattern) for pattern in wanted)]


def _is_inside(name: str) -> bool:
    """Return whether a relative path stays inside its folder."""
    return not name.startswith("/") and ".." not in name.split("/")


def _untag(fields: dict[str, Any]) -> Any:
    """Return the float for a {"__float__": ...} object, transformers' JSON for infinity, or else `fields`."""
    return (
        float(fields["__float__"])
        if fields.keys() == {"__float__"} and isinstance(fields["__float__"], str)
        else fields
    )


def read_json(path: Path) -> Any:
    """Read a checkpoint's JSON file. Raise SetupError if it is unreadable or invalid."""
    try:
        return json.loads(path.read_bytes(), object_hook=_untag)
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from None


def weight_names(folder: Path, layout: Layout = MODEL, offered: Container[str] = ()) -> list[str]:
    """Return the names of a checkpoint's weight files, from its index if it has one.

    `offered` are files that are not in `folder` yet, but can be downloaded. If there are no weights at all,
    return the usual file name, for the caller to report as missing.
    """
    found = (name for name in layout.weights if name in offered or (folder / name).exists())
    if not (first := next(found, None)) or not first.endswith(".json"):
        return [first or next(name for name in layout.weights if not name.endswith(".json"))]
    names = sorted(set(read_json(folder / first).get("weight_map", {}).values()))
    if not names or not all(map(_is_inside, names)):
        raise SetupError(f"{folder / first} must list files in its own folder.")
    return names


def tensor_names(folder: Path) -> set[str] | None:
    """Return a model's tensor names from its index or its one safetensors file. None if it has neither."""
    first = next((folder / name for name in MODEL.weights if (folder / name).is_file()), None)
    if first and first.suffix == ".json":
        return set(read_json(first).get("weight_map", ()))
    return set(_tensor_spans(first) or ()) if first and first.suffix == ".safetensors" else None


def find_missing_or_damaged(folder: Path, layout: Layout = MODEL, *, weights: bool) -> str | None:
    """Return a message that names a checkpoint's first missing or damaged file, or None if it is usable.

    The config and the tokenizer need only exist. The weight files are checked only with `weights`.
    """
    if not (folder / layout.config).is_file():
        return f"{layout.config} is missing"
    if layout.has_tokenizer and not any(all((folder / n).is_file() for n in names) for names in _TOKENIZERS):
        return "tokenizer.json is missing"
    for name in weight_names(folder, layout) if weights else ():
        if not (folder / name).is_file():
            return f"{name} is missing"
        if is_damaged(folder / name):
            return f"{name} is cut short or damaged" + ", or older than torch 1.6" * name.endswith(".bin")
    return None


def is_damaged(path: Path) -> bool:
    """Return whether a weights file exists, but is cut short or has a broken header."""
    if path.suffix == ".bin":  # A zip archive, whose directory comes last.
        return path.is_file() and not zipfile.is_zipfile(path)
    return path.suffix == ".safetensors" and path.is_file() and _tensor_spans(path) is None


def _tensor_spans(path: Path) -> dict[str, range] | None:
    """Return each tensor's byte range in a safetensors file, or None if the file is damaged or cut short."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(start - 8)) if start <= size else {}
            header.pop("__metadata__", None)
            spans = {
                name: range(*(start + at for at in entry["data_offsets"])) for name, entry in header.items()
            }
        except (ValueError, LookupError, TypeError, AttributeError):
            return None
    return spans if spans and max(span.stop for span in spans.values()) == size else None


def fingerprint(folder: Path, layout: Layout = MODEL) -> str:
    """Return a short hash of a checkpoint's config and both ends of every tensor, which is quick to take."""
    digest = hashlib.sha256((folder / layout.config).read_bytes())
    for name in weight_names(folder, layout):
        if name.endswith(".bin"):
            with zipfile.ZipFile(folder / name) as archive:
                digest.update(repr([entry.CRC for entry in archive.infolist()]).encode())
            continue
        with (folder / name).open("rb") as file:
            for tensor, span in sorted((_tensor_spans(folder / name) or {}).items()):
                digest.update(tensor.encode())
                for sample in (span[:2048], span[-2048:]):
                    file.seek(sample.start)
                    digest.update(file.read(len(sample)))
    return digest.hexdigest()[:16]
