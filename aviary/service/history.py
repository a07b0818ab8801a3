"""Each model's latest lines, for `aviary logs`."""

import json
import re
from collections import deque
from collections.abc import Collection, Iterable
from datetime import UTC, datetime

MOST_LINES = 10_000
_FIELD = re.compile(r'(\w+)=("(?:[^"\\]|\\.)*"|\S+)')


class History:
    def __init__(self) -> None:
        self._count = 0
        self._lines: deque[tuple[int, str | None, str]] = deque(maxlen=MOST_LINES)

    def add_requests(self, lines: Iterable[str]) -> None:
        """Their models are read only if somebody asks."""
        for line in lines:
            self._add(None, line)

    def add_state(self, model: str, replica: str, state: str, detail: str) -> None:
        when = datetime.now(UTC).isoformat(timespec="milliseconds")
        self._add(
            model,
            f"time={when} replica={replica} state={state}" + f" detail={json.dumps(detail)}" * bool(detail),
        )

    def read(self, models: Collection[str], after: int, most: int) -> tuple[int, list[str]]:
        """Also returns what to pass as `after` next time."""
        found: list[str] = []
        spellings = [json.dumps(model)[1:-1] for model in models]
        for number, model, line in reversed(self._lines):
            if number <= after <= self._count or len(found) == most:
                break
            if model in models or (
                not model and any(each in line for each in spellings) and _model_of(line) in models
            ):
                found.append(line)
        return self._count, found[::-1]

    def _add(self, model: str | None, line: str) -> None:
        self._count += 1
        self._lines.append((self._count, model, line))


def _model_of(line: str) -> object:
    if line.startswith("{"):
        return json.loads(line).get("model")
    value = dict(_FIELD.findall(line)).get("model", "")
    return json.loads(value) if value.startswith('"') else value
