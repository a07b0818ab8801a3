"""Makes a checkpoint's folder for a GGUF file: a config, a tokenizer, an index of tensors, and links to it.

Building a tokenizer takes seconds, so the folder is kept in the cache, under gguf-v2.
"""

import json
import re
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from xxhash import xxh3_64, xxh3_64_hexdigest

from aviary.errors import SetupError
from aviary.files import replacing, stamp_file
from aviary.machine import cache_folder
from aviary.weights import caches
from aviary.weights.snapshot import GGUF_INDEX

_CHECKSUM = ".checksum"
SPLIT = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


def parts_of(name: str) -> list[str]:
    """Return the names of all files of a split GGUF model, given one of them."""
    if not (split := SPLIT.search(name)):
        return [name]
    return [f"{name[: split.start()]}-{part + 1:05}-of-{split[1]}.gguf" for part in range(int(split[1]))]


def gguf_folder(path: Path) -> Path:
    """Return the cached checkpoint folder for a GGUF file, and build it if missing or damaged."""
    files = [path.absolute().with_name(name) for name in parts_of(path.name)]
    if missing := next((file for file in files if not file.is_file()), None):
        raise SetupError(f"{missing}: no such file.")
    folder = cache_folder() / "gguf-v2" / xxh3_64_hexdigest(repr(list(map(stamp_file, files))).encode())
    if not _is_intact(folder):
        try:
            _write(folder, files)
        except OSError as error:
            raise SetupError(
                f"{folder}: {error.strerror}. Run `aviary cache prune`, or set AVIARY_CACHE."
            ) from None
    caches.mark_used(folder / _CHECKSUM)
    return folder


def _checksum(folder: Path) -> bytes:
    """Hash the folder's generated files, and the targets of its links to GGUF files."""
    digest = xxh3_64()
    for path in sorted([*folder.glob("[!.]*.*"), *folder.glob("*/*.json")]):
        digest.update(path.name.encode())
        digest.update(bytes(path.readlink()) if path.suffix == ".gguf" else path.read_bytes())
    return digest.hexdigest().encode()


def _is_intact(folder: Path) -> bool:
    """Return whether the folder's contents match its stored checksum."""
    with suppress(OSError):
        return _checksum(folder) == (folder / _CHECKSUM).read_bytes()
    return False


def _write(folder: Path, files: list[Path]) -> None:
    """Generate the config, tokenizer and tensor index for GGUF `files` in `folder`, and link to them."""
    from aviary.weights.gguf.header import read_header
    from aviary.weights.gguf.index import index_tensors
    from aviary.weights.gguf.settings import describe_model
    from aviary.weights.gguf.tokenizer import describe_tokenizer

    try:
        headers = {f"{number}.gguf": read_header(file) for number, file in enumerate(files)}
    except (ValueError, OSError) as error:
        raise SetupError(
            f"{files[0]} is cut short, damaged or not a GGUF file ({error}). Download it again."
        ) from None
    try:
        fields = headers["0.gguf"].fields
        tensors = {name: tensor for header in headers.values() for name, tensor in header.tensors.items()}
        contents = describe_model(fields, tensors) | describe_tokenizer(fields)
        contents[GGUF_INDEX], contents["config.json"]["quantization_config"] = index_tensors(headers)
    except KeyError as error:
        raise SetupError(f"{files[0]} has no {error}.") from None
    except SetupError as error:
        raise SetupError(f"{files[0]}: {error}") from None
    except Exception as error:  # The tokenizers library raises plain exceptions.
        raise SetupError(f"{files[0]} has settings that contradict each other: {error!r}") from None
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if _is_intact(folder):  # Another process was quicker, and may be reading it.
            return
        for name, content in contents.items():
            (folder / name).parent.mkdir(exist_ok=True)
            with replacing(folder / name) as written:
                written.write(json.dumps(content).encode())
        for name, file in zip(headers, files, strict=True):
            (folder / name).unlink(missing_ok=True)
            (folder / name).symlink_to(file)
        with replacing(folder / _CHECKSUM) as written:
            written.write(_checksum(folder))
