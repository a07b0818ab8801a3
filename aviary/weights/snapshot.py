"""Which files make a checkpoint, and whether a folder has them whole."""

import hashlib
import json
from collections.abc import Callable, Iterable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from aviary.errors import SetupError

Progress = Callable[[int, int], None]  # Done, and in all. Some mirrors give no total, and it is 0.

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
_METADATA = (
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "vocab.*",
    "merges.txt",
    "modules.json",
    "sentence_bert_config.json",
    "[0-9]_*/config.json",
    INDEX,
)
_TOKENIZERS = (("tokenizer.json",), ("tokenizer.model",), ("vocab.txt",), ("vocab.json", "merges.txt"))


def metadata_names(names: Iterable[str]) -> list[str]:
    return [name for name in names if _is_inside(name) and any(fnmatch(name, wanted) for wanted in _METADATA)]


def _is_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in name.split("/")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from None


def weight_names(folder: Path) -> list[str]:
    if not (folder / INDEX).exists():
        return [SINGLE_FILE]
    names = sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))
    if not names or not all(map(_is_inside, names)):
        raise SetupError(f"{folder / INDEX} must list files in its own folder.")
    return names


def find_gap(folder: Path, *, weights: bool) -> str | None:
    """Say what keeps `folder` from being a usable checkpoint, if anything does."""
    if not (folder / "config.json").is_file():
        return "config.json is missing"
    if not any(all((folder / name).is_file() for name in names) for names in _TOKENIZERS):
        return "tokenizer.json is missing"
    for name in weight_names(folder) if weights else ():
        if not (folder / name).is_file():
            return f"{name} is missing (only safetensors weights are read)"
        if is_damaged(folder / name):
            return f"{name} is cut short or damaged"
    return None


def is_damaged(path: Path) -> bool:
    return path.suffix == ".safetensors" and path.is_file() and _tensor_spans(path) is None


def _tensor_spans(path: Path) -> dict[str, range] | None:
    """Return where each tensor lies in a safetensors file, or None if its header and size disagree."""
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


def fingerprint(folder: Path) -> str:
    """Identify the weights by the config and by both ends of every tensor, which is quick at any size."""
    digest = hashlib.sha256((folder / "config.json").read_bytes())
    for name in weight_names(folder):
        with (folder / name).open("rb") as file:
            for tensor, span in sorted((_tensor_spans(folder / name) or {}).items()):
                digest.update(tensor.encode())
                for sample in (span[:2048], span[-2048:]):
                    file.seek(sample.start)
                    digest.update(file.read(len(sample)))
    return digest.hexdigest()[:16]
