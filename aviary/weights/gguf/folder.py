"""Makes a checkpoint's folder for a GGUF file: a config, a tokenizer, an index of tensors, and links to it.

Parsing a header takes seconds, so the folder is kept, under gguf-v1 in the cache.
"""

import hashlib
import json
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from aviary.errors import SetupError
from aviary.machine import cache_folder
from aviary.weights.snapshot import GGUF_INDEX

SPLIT = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


def parts_of(name: str) -> list[str]:
    """A large model is split over several files."""
    if not (split := SPLIT.search(name)):
        return [name]
    return [f"{name[: split.start()]}-{part + 1:05}-of-{split[1]}.gguf" for part in range(int(split[1]))]


def gguf_folder(path: Path) -> Path:
    files = [path.absolute().with_name(name) for name in parts_of(path.name)]
    if missing := next((file for file in files if not file.is_file()), None):
        raise SetupError(f"{missing}: no such file.")
    identity = repr([(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files])
    folder = cache_folder() / "gguf-v1" / hashlib.sha256(identity.encode()).hexdigest()[:16]
    if not (folder / GGUF_INDEX).is_file():
        folder.parent.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(prefix=".", dir=folder.parent))
        try:
            _write(partial, files)
            with suppress(OSError):  # Another process was quicker.
                partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return folder


def _write(folder: Path, files: list[Path]) -> None:
    from gguf import GGUFReader

    from aviary.weights.gguf.model import describe_model
    from aviary.weights.gguf.tokenizer import describe_tokenizer

    try:
        readers = {f"{number}.gguf": GGUFReader(file) for number, file in enumerate(files)}
        fields = {name: field.contents() for name, field in readers["0.gguf"].fields.items()}
    except (ValueError, IndexError, OSError) as error:
        raise SetupError(
            f"{files[0]} is cut short, damaged or not a GGUF file ({error}). Download it again."
        ) from None
    try:
        contents = describe_model(fields, readers) | describe_tokenizer(fields)
    except KeyError as error:
        raise SetupError(f"{files[0]} has no {error}.") from None
    except SetupError as error:
        raise SetupError(f"{files[0]}: {error}") from None
    for name, content in contents.items():
        (folder / name).write_text(json.dumps(content))
    for name, file in zip(readers, files, strict=True):
        (folder / name).symlink_to(file)
