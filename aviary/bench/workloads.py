"""The shapes of load, and their prompts."""

import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from aviary.bench.traces import Blocks, Message, Turn, read_traces
from aviary.errors import InvalidRequest

MAX_CLIENTS = 4096
MAX_TOKENS = 200_000

# Common vocabularies spell each of these, after a space, as one token.
_WORDS = (  # noqa: SIM905
    "bird tree river stone light wind rain field road bridge garden window table paper music color sound "
    "morning winter summer island forest market letter picture animal city village mountain ocean star "
    "green small quiet early open walk carry follow build watch remember under between toward"
).split()


class Prompt(NamedTuple):
    text: str | tuple[Message, ...]
    output_tokens: int
    pause_s: float = 0  # How long to wait before sending it.


@dataclass(frozen=True, slots=True)
class Workload:
    clients: int
    requests: int
    prompt_tokens: tuple[int, int]  # The minimum and the maximum.
    output_tokens: tuple[int, int]
    shared_tokens: int = 0

    def prompts(self, seed: int | None) -> list[Prompt]:
        """Generate `requests` prompts of random words, with lengths spread evenly over the workload's ranges.

        The seed picks only the words, so every run does the same work.
        """
        words, order = random.Random(seed), random.Random(0)
        shared = words.choices(_WORDS, k=self.shared_tokens)
        lengths = [
            order.sample(
                [round(low + (high - low) * (at + 0.5) / self.requests) for at in range(self.requests)],
                self.requests,
            )
            for low, high in (self.prompt_tokens, self.output_tokens)
        ]
        return [
            Prompt("".join(f" {word}" for word in shared + words.choices(_WORDS, k=prompt)), output)
            for prompt, output in zip(*lengths, strict=True)
        ]

    def sessions(self, seed: int | None) -> Iterator[Iterable[Prompt]]:
        """Yield each generated prompt as a conversation of one turn, for any client to send."""
        return ([prompt] for prompt in self.prompts(seed))


@dataclass(frozen=True, slots=True)
class Replay:
    """Recorded conversations. Each turn is sent once the one before is answered, and its pause is over."""

    clients: int
    conversations: Sequence[Sequence[Turn]]
    shrink: int  # Recorded tokens for each that is sent, where a trace has no text.
    longest_pause_s: float

    def sessions(self, seed: int | None) -> Iterator[Iterable[Prompt]]:
        """Yield each recorded conversation's prompts, which one client sends in order.

        The seed varies how they begin, so that a run with another seed gets no prefix cache hits from this
        one.
        """
        chance = random.Random(seed)
        return (self._prompts(turns, chance.getrandbits(32)) for turns in self.conversations)

    def _prompts(self, turns: Sequence[Turn], name: int) -> Iterator[Prompt]:
        """Yield a prompt for each recorded turn, with random words where the trace has only block hashes.

        `name` is a random number that keeps this conversation from sharing a prefix with any other.
        """

        @cache
        def words_of(block: int, tokens: int) -> str:
            """Return `tokens` random words, always the same for this block of this conversation."""
            return "".join(f" {word}" for word in random.Random(f"{name} {block}").choices(_WORDS, k=tokens))

        for turn in turns:
            pause_s = min(turn.pause_s, self.longest_pause_s)
            if isinstance(turn.prompt, Blocks):
                tokens = max(turn.prompt.block_tokens // self.shrink, 1)
                text = "".join(words_of(block, tokens) for block in turn.prompt.ids)
                yield Prompt(text, max(turn.output_tokens // self.shrink, 1), pause_s)
            else:
                system = {"role": "system", "content": f"Session {name}."}
                yield Prompt((system, *turn.prompt), turn.output_tokens, pause_s)


WORKLOADS = {
    "single": Workload(1, 3, (32, 32), (96, 96)),
    "chat": Workload(16, 32, (16, 128), (32, 128)),
    "prefix": Workload(8, 16, (16, 32), (24, 48), shared_tokens=768),
    "prefill": Workload(2, 4, (900, 1100), (1, 1)),
    "long": Workload(2, 2, (5800, 6200), (64, 64)),
}


def plan_sweep(
    name: str,
    concurrency: str | None,
    requests: int | None,
    prompt_tokens: str | None,
    output_tokens: str | None,
) -> list[Workload]:
    """Return the named workload with the command's options applied, once for each count of clients."""
    if name not in WORKLOADS:
        raise InvalidRequest(f"--workload must be one of {', '.join(WORKLOADS)}.")
    base = WORKLOADS[name]
    base = replace(
        base,
        prompt_tokens=_read_range(prompt_tokens, "--prompt-tokens") if prompt_tokens else base.prompt_tokens,
        output_tokens=_read_range(output_tokens, "--output-tokens") if output_tokens else base.output_tokens,
    )
    if not concurrency:
        return [replace(base, requests=requests or base.requests)]
    counts = _read_clients(concurrency)
    return [replace(base, clients=count, requests=requests or max(2 * count, 4)) for count in counts]


def plan_replay(
    paths: Sequence[Path], concurrency: str | None, turns: int | None, shrink: int, longest_pause_s: float
) -> list[Replay]:
    """Read recorded conversations, and return a replay of their first `turns` for each count of clients.

    `concurrency` lists those counts, by default one client for each conversation. `shrink` divides the token
    counts of traces that have no text, and `longest_pause_s` caps the wait between turns.
    """
    conversations = [conversation[:turns] for conversation in read_traces(paths)]
    counts = _read_clients(concurrency) if concurrency else [min(len(conversations), MAX_CLIENTS)]
    return [Replay(count, conversations, shrink, longest_pause_s) for count in counts]


def _read_clients(concurrency: str) -> list[int]:
    """Parse --concurrency, a comma-separated list of client counts."""
    return _read_numbers(concurrency, ",", MAX_CLIENTS, "--concurrency", "1,4,16")


def _read_range(text: str, option: str) -> tuple[int, int]:
    """Parse an option's `N` or `LOW-HIGH` as a range of token counts."""
    numbers = _read_numbers(text, "-", MAX_TOKENS, option, "64 or 16-128")
    return min(numbers), max(numbers)


def _read_numbers(text: str, separator: str, maximum: int, option: str, example: str) -> list[int]:
    """Parse an option's separated integers, from 1 to `maximum`. The error shows `example`."""
    parts = [part.strip() for part in text.split(separator)]
    if not all(re.fullmatch("[0-9]{1,9}", part) and 1 <= int(part) <= maximum for part in parts):
        raise InvalidRequest(f"{option} takes numbers from 1 to {maximum:,}, such as {example}.")
    return list(map(int, parts))
