"""The files of `aviary query` and `aviary evaluate`, in the original Aviary's formats."""

import json
import os
import re
from itertools import count
from pathlib import Path

from aviary.client.endpoint import Json
from aviary.errors import InvalidRequest
from aviary.files import read_text, replacing

MAX_BYTES = 256 << 20
_DEFAULT_OUTPUTS = (Path("aviary-output.json"), Path("evaluation-output.json"))

Answers = dict[str, list[Json]]  # For each prompt: `model`, `result`, and `stats` or `rank`.


def read_prompts(path: Path, separator: str) -> list[str]:
    """Return a text file's stripped, non-empty prompts, split at `separator`. Raise if there are none."""
    if not separator:
        raise InvalidRequest("--separator is empty. Give the text that stands between prompts.")
    cut = re.escape(separator)
    if len(set(separator)) == 1:
        cut += "+"  # A rule that was drawn too long is still one separator.
    text = re.sub("\r\n?", "\n", _read_text(path))
    if not (prompts := [prompt for piece in re.split(cut, text) if (prompt := piece.strip())]):
        raise InvalidRequest(f"{path}: there is no prompt in it.")
    return prompts


def read_answers(path: Path) -> Answers:
    """Read and validate a JSON file of prompts and answers, as `aviary query` writes it."""
    try:
        answers = json.loads(_read_text(path))
    except json.JSONDecodeError as error:
        raise InvalidRequest(f"{path}:{error.lineno}: not valid JSON: {error.msg}.") from None
    except (ValueError, RecursionError):
        answers = None
    if not (answers and isinstance(answers, dict)):
        raise InvalidRequest(f"{path}: expected prompts and their answers, as `aviary query` writes them.")
    for prompt, entries in answers.items():
        if not (entries and isinstance(entries, list) and all(map(_is_answer, entries))):
            raise InvalidRequest(
                f"{path}: the prompt {prompt[:60]!r} needs a list of answers, each with `model` and `result`."
            )
    return answers


def check_writable(path: Path, source: Path | None) -> None:
    """Raise InvalidRequest if the output `path` cannot be written, or is the input file `source`."""
    exists = os.access(path, os.F_OK)
    if not os.access(path if exists else f"{path.parent}/", os.W_OK) or (exists and path.is_dir()):
        raise InvalidRequest(f"{path}: cannot be written. Name a file in a folder that you can write.")
    if source and exists and path.is_file() and path.samefile(source):
        raise InvalidRequest(f"{path}: this is also the input. Name another file.")


def set_aside(path: Path) -> Path | None:
    """Keep an earlier run's output by renaming it to NAME.N.json, and return its new path.

    This applies only to the default outputs of `aviary query` and `aviary evaluate`. For any other path, a
    missing file or a symlink, change nothing and return None.
    """
    if not (path in _DEFAULT_OUTPUTS and path.is_file()) or path.is_symlink():
        return None
    names = (path.with_suffix(f".{number}.json") for number in count(1))
    try:
        return path.rename(next(name for name in names if not name.exists()))
    except OSError as error:
        raise InvalidRequest(f"{path}: {error.strerror}.") from None


def write_answers(path: Path, answers: Answers) -> None:
    """Write the answers as JSON, replacing the file atomically where that is possible."""
    data = (json.dumps(answers, indent=2) + "\n").encode()
    target = path.resolve()
    try:
        if (path.exists() and not path.is_file()) or not os.access(target.parent, os.W_OK):
            path.write_bytes(data)  # A pipe or a device cannot be replaced.
            return
        with replacing(target) as file:
            file.write(data)
    except OSError as error:
        raise InvalidRequest(f"{path}: {error.strerror}.") from None


def _is_answer(entry: object) -> bool:
    """Return whether `entry` is an object whose `model` and `result` are strings."""
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("model", "result"))


def _read_text(path: Path) -> str:
    """Return a file's text. Raise InvalidRequest if it has NULs, or SetupError if unreadable or too large."""
    if "\0" in (text := read_text(path, MAX_BYTES)):
        raise InvalidRequest(f"{path}: not a text file. Save it as UTF-8.")
    return text
