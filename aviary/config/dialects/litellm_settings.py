"""Reads the sections of LiteLLM's config.yaml key by key, and accounts for each key that is left."""

import os
import re
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from aviary.config.dialects.translation import Change
from aviary.config.document import Document, KeyPath
from aviary.errors import SetupError

ENVIRONMENT = "os.environ/"
_MAX_MISTAKES = 20
# Settings that change no answer and loosen no guard, by patterns of their names.
_DROPPED = {
    r"set_verbose|json_logs|turn_off_message_logging|redact_\w+|disable_(spend|error)_logs|log_level": (
        "Aviary writes one line for each request, with no text of its own"
    ),
    r"telemetry": "Aviary sends none",
    r"redis_\w+": "routers share their counts without Redis",
    r"background_health_checks|health_check_\w+": "a server's health is learned from requests",
    r"api_version": "Azure's v1 routes need none",
    r"enable_pre_call_checks": "rpm and tpm always hold",
    r"modify_params": "messages are always fitted to the upstream's protocol",
}
_ADVICE = {
    r"database_\w+|store_model_in_db|proxy_batch_write_at": (
        "keys, models and usage are kept in --state. Issue the database's keys again with `aviary keys add`"
    ),
    r"max_budget|budget_duration|\w+_budget\w*|default_team_settings|access_groups|team_id": (
        "give budgets and models to keys and teams, with `aviary keys add` and `aviary teams set`"
    ),
    r"(success_|failure_|service_)?callbacks?|alerting\w*": "use /metrics, OpenTelemetry's traces or the log",
    r"routing_strategy": "a name's deployments share its conversations by weight, as with simple-shuffle",
    r"include": "put the other files' sections into this one",
    r"ssl_verify": "name your authority's certificate in SSL_CERT_FILE",
}
_NO_OP_VALUES = {"routing_strategy": ("simple-shuffle",), "ssl_verify": (True,)} | dict.fromkeys(
    ("callbacks", "success_callback", "failure_callback"), (["prometheus"], "prometheus")
)
_MEANINGFUL_WHEN_FALSE = ("ssl_verify", "max_budget")


class Findings:
    """Collects the errors found in one file, so that they are reported together."""

    def __init__(self, document: Document) -> None:
        self.document, self.mistakes = document, list[str]()
        self.variables: Mapping[str, str] = os.environ

    def refuse(self, keys: KeyPath, problem: str) -> None:
        """Record an error at a key. `raise_mistakes` raises them all later."""
        self.mistakes.append(f"{self.document.place(keys)}: {'.'.join(map(str, keys))}: {problem}")

    def raise_mistakes(self) -> None:
        """Raise one SetupError that lists the recorded errors, if there are any."""
        if self.mistakes:
            raise SetupError("\n".join(self.mistakes[:_MAX_MISTAKES]))


class Settings:
    """One section of the file. Each key is taken once, and `finish` drops or refuses the rest."""

    def __init__(self, findings: Findings, keys: KeyPath, given: Any) -> None:
        """Wrap the section `given`, found at the path `keys`. Errors are recorded in `findings`."""
        self.findings, self.keys = findings, keys
        self.changes: list[Change] = []
        if not isinstance(given, dict | None):
            findings.refuse(keys, "must be a section of indented `key: value` lines")
        section = given if isinstance(given, dict) else {}
        self.left = {name: value for name, value in section.items() if value is not None}

    def section(self, name: str) -> "Settings":
        """Consume the subsection `name`, and return its reader, which shares this one's change list."""
        inner = Settings(self.findings, (*self.keys, name), self.left.pop(name, None))
        inner.changes = self.changes
        return inner

    def take_as_written(self, name: str) -> str | None:
        """Remove a key and return its text, without resolving `os.environ/`. None if absent or not text."""
        if (value := self.left.pop(name, None)) is None:
            return None
        if isinstance(value, dict | list):
            self.refuse(name, "must be a text")
            return None
        return self.findings.document.spellings.get((*self.keys, name), str(value)).strip()

    def take(self, name: str, kind: Any) -> Any:
        """Remove a key and return its value validated as `kind`, resolving `os.environ/`.

        Return None if it is absent. An invalid value also gives None, and records an error.
        """
        value = self.take_as_written(name) if kind is str else self.left.pop(name, None)
        if isinstance(value, str) and value.startswith(ENVIRONMENT):
            variable = value.removeprefix(ENVIRONMENT).strip()
            if not (value := self.findings.variables.get(variable)):
                return self.refuse(name, f"the variable {variable} is not set")
        try:
            return None if value is None else TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            return self.refuse(name, error.errors()[0]["msg"].replace("Input should be", "must be"))

    def refuse(self, name: str, problem: str) -> Any:
        """Record an error at one of this section's keys, and return None."""
        self.findings.refuse((*self.keys, name), problem)

    def note(self, name: str, what: str) -> None:
        """Record for `aviary check` what became of the LiteLLM key `name`, such as "is dropped"."""
        self.changes.append(Change(".".join(map(str, (*self.keys, name))), what))

    def finish(self) -> None:
        """Handle the keys that were not taken: drop those with no effect, and record errors for the rest."""
        for name, value in self.left.items():
            is_off = not value and name not in _MEANINGFUL_WHEN_FALSE
            if is_off or value in _NO_OP_VALUES.get(name, ()):
                continue
            if why := _look_up(_DROPPED, name):
                self.note(name, f"is dropped: {why}")
            else:
                advice = _look_up(_ADVICE, name)
                self.refuse(name, f"is not supported: {advice}" if advice else "is not supported; remove it")
        self.left = {}


def _look_up(table: Mapping[str, str], name: str) -> str | None:
    """Return the text of the first pattern in `table` that matches all of `name`, or None."""
    return next((text for pattern, text in table.items() if re.fullmatch(pattern, name)), None)
