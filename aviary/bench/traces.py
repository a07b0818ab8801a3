"""Reads recorded conversations: kv-cache-tester's, which have no text, and LMCache's agent traces."""

import gzip
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from aviary.errors import InvalidRequest
from aviary.files import decode_text

MAX_BYTES = 256 << 20  # The limit for one file, once it is unpacked.
_SUFFIXES = (".json", ".jsonl", ".json.gz", ".jsonl.gz")
_CHARACTERS_A_TOKEN = 4

_Amount = Annotated[int, msgspec.Meta(ge=0, le=10_000_000)]
Message = dict[str, str]


class Blocks(NamedTuple):
    """A prompt of which only its blocks' ids are known. Equal ids mean equal prompts up to there."""

    ids: list[int]
    block_tokens: int


class Turn(NamedTuple):
    prompt: Blocks | tuple[Message, ...]
    output_tokens: int
    pause_s: float = 0  # Between the last answer and this request.
    ends_in_call: bool = False
    answer: str = ""  # The model's reply, if the trace recorded it.


class _HashedRequest(msgspec.Struct):
    hash_ids: list[int] | None = None  # An entry for a sub-agent has none.
    out: _Amount = 1
    think_time: float | None = None
    stop: str | None = None


class _HashedTrace(msgspec.Struct):
    requests: list[_HashedRequest]
    block_size: Annotated[int, msgspec.Meta(ge=1, le=4096)]


class _TextRow(msgspec.Struct):
    timestamp: float
    input: str  # All that the agent's side has said so far, without the model's replies.
    output: str


def read_traces(paths: Iterable[Path]) -> list[list[Turn]]:
    """Read recorded conversations, one from each file, and return each as its list of turns.

    A folder stands for the .json and .jsonl files in it, which may be gzipped.
    """
    conversations: list[list[Turn]] = []
    for path in paths:
        is_folder = path.is_dir()
        files = (
            sorted(file for file in path.iterdir() if file.name.endswith(_SUFFIXES)) if is_folder else [path]
        )
        if not files:
            raise InvalidRequest(f"{path} has no files that end in {', '.join(_SUFFIXES)}.")
        conversations += map(_read_file, files)
    return conversations


def _read_file(path: Path) -> list[Turn]:
    """Read one conversation from a .json or .jsonl trace, which may be gzipped."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InvalidRequest(f"{path} has more than {MAX_BYTES >> 20} MiB. Split it.")
        text = decode_text(content)
        if ".jsonl" in path.suffixes:
            turns = _from_text(msgspec.json.Decoder(_TextRow).decode_lines(text))
        else:
            turns = _from_hashes(msgspec.json.decode(text, type=_HashedTrace))
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidRequest(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise InvalidRequest(
            f"{path} is not a trace: {error}. A .json file has block_size and requests with hash_ids, and a "
            ".jsonl file has rows with timestamp, input and output."
        ) from None
    if not turns:
        raise InvalidRequest(f"{path} has no requests.")
    return turns


def _from_hashes(trace: _HashedTrace) -> list[Turn]:
    """Convert a kv-cache-tester trace to turns.

    A turn with no recorded stop reason counts as a tool call, as over 90% of the recorded ones are.
    """
    return [
        Turn(
            Blocks(request.hash_ids, trace.block_size),
            output_tokens=max(request.out, 1),
            pause_s=max(request.think_time or 0, 0),
            ends_in_call=request.stop in ("tool_use", "", None),
        )
        for request in trace.requests
        if request.hash_ids
    ]


def _from_text(rows: Sequence[_TextRow]) -> list[Turn]:
    """Convert an LMCache agent trace to turns. Each row's new input becomes a user message."""
    turns, history, previous_input = [], tuple[Message, ...](), ""
    for row in sorted(rows, key=lambda row: row.timestamp):
        if not row.input.startswith(previous_input):  # The agent has rewritten its history.
            history, previous_input = (), ""
        history += ({"role": "user", "content": row.input[len(previous_input) :]},)
        turns.append(Turn(history, max(len(row.output) // _CHARACTERS_A_TOKEN, 1), answer=row.output))
        history, previous_input = (*history, {"role": "assistant", "content": row.output}), row.input
    return turns
