"""The files of `aviary query` and `aviary evaluate`, in the original Aviary's formats."""

import codecs
import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from aviary.client.endpoint import Json
from aviary.errors import InvalidRequest

MAX_BYTES = 256 << 20

Answers = dict[str, list[Json]]  # For each prompt: `model`, `result`, and `stats` or `rank`.


def read_prompts(path: Path, separator: str) -> list[str]:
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
    """Fail before the work is done, not after."""
    exists = os.access(path, os.F_OK)
    if not os.access(path if exists else f"{path.parent}/", os.W_OK) or (exists and path.is_dir()):
        raise InvalidRequest(f"{path}: cannot be written. Name a file in a folder that you can write.")
    if source and exists and path.is_file() and path.samefile(source):
        raise InvalidRequest(f"{path}: this is also the input. Name another file.")


def write_answers(path: Path, answers: Answers) -> None:
    data = (json.dumps(answers, indent=2) + "\n").encode()
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        if (path.exists() and not path.is_file()) or not os.access(target.parent, os.W_OK):
            path.write_bytes(data)  # A pipe or a device cannot be replaced.
            return
        draft.write_bytes(data)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise InvalidRequest(f"{path}: {error.strerror}.") from None


def _is_answer(entry: object) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("model", "result"))


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidRequest(f"{path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InvalidRequest(f"{path}: larger than the limit of {MAX_BYTES >> 20} MiB. Split it.")
    try:
        text = data.decode(
            "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
        )
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidRequest(f"{path}:{line}: not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise InvalidRequest(f"{path}: not a text file. Save it as UTF-8.")
    return text
