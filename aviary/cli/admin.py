"""`aviary keys`, `usage`, `alias` and `logs`."""

import csv
import io
import math
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from aviary.cli.console import note, say, say_json, say_table
from aviary.cli.manage import find_service
from aviary.config.document import document_of
from aviary.config.service import ApiKey, KeyLimits, digest_key
from aviary.config.validate import validate
from aviary.errors import SetupError
from aviary.service.history import MOST_LINES
from aviary.service.usage import COUNTS

_LONGEST_NAME = 200


def _administer(address: str | None, command: str, *arguments: Any) -> Any:
    return find_service(address)[0].administer(command, *arguments)


def _check_name(name: str) -> str:
    if not (name.isprintable() and name == name.strip() and 0 < len(name) <= _LONGEST_NAME):
        raise SetupError(
            f"A name must be 1 to {_LONGEST_NAME} printable characters, with no space at its ends."
        )
    return name


def add_key(given: dict[str, Any], address: str | None, *, as_json: bool) -> None:
    _check_name(given["name"])
    limits, secret = validate(document_of(given, "the key"), KeyLimits), f"sk-{secrets.token_urlsafe(32)}"
    key = ApiKey(digest=digest_key(secret.encode()), **limits.model_dump(exclude_unset=True))
    if key.has_expired:
        raise SetupError(f"--expires {given['expires']} is in the past. Give a later day.")
    _administer(address, "add_key", key)
    if as_json:
        return say_json({"key": secret} | limits.model_dump(mode="json"))
    note(f"The key of {key.name} is shown only this once:")
    return say(secret)


def revoke_key(name: str, address: str | None) -> None:
    _administer(address, "revoke_key", name)
    say(f"{name}: revoked")


def show_keys(address: str | None, *, as_json: bool) -> None:
    keys = _administer(address, "list_keys")
    if as_json:
        return say_json({"keys": keys})
    columns = {"Name": "name", "State": "state", "Models": "models", "Requests/min": "requests_per_minute"}
    columns |= {"Tokens/min": "tokens_per_minute", "Tokens/month": "tokens_per_month"}
    columns |= {"This month": "tokens_this_month", "Expires": "expires"}
    keys = [key | {"models": ", ".join(key["models"] or ["all"])} for key in keys]
    return say_table(list(columns), ([key[name] for name in columns.values()] for key in keys))


def show_usage(
    since: str, until: str, key: str | None, address: str | None, *, as_csv: bool, as_json: bool
) -> None:
    rows = [row for row in _administer(address, "usage", None, since, until) if key in (None, row["key"])]
    names = ("day", "key", "model", *COUNTS)
    if as_json:
        say_json({"usage": rows})
    elif as_csv:
        cells = ([_as_cell(row[name]) for name in names] for row in rows)
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows([names, *cells])
        say(text.getvalue().removesuffix("\n"))
    else:
        totals = ["Total", "", "", *(sum(row[name] for row in rows) for name in COUNTS)]
        headings = [name.replace("_", " ").capitalize() for name in names]
        say_table(headings, [*([row[name] for name in names] for row in rows), totals])


def _as_cell(value: object) -> object:
    """A spreadsheet would run text that begins as a formula does."""
    return (
        f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
    )


def manage_alias(
    name: str | None, models: Sequence[str], address: str | None, *, remove: bool, as_json: bool
) -> None:
    if remove and (models or not name):
        raise SetupError("--remove takes an alias's name, and no model.")
    shares = dict(map(_read_share, models))
    if len(shares) < len(models) or (models and not any(shares.values())):
        raise SetupError("Name each model once, and give at least one a share above 0.")
    service, _ = find_service(address)
    if name and (remove or models):
        service.administer(
            "set_alias", _check_name(name), {model: share for model, share in shares.items() if share}
        )
    aliases = {each: own for each, own in service.administer("list_aliases").items() if name in (None, each)}
    if as_json:
        say_json({"aliases": aliases})
    elif not aliases and name and not remove:
        raise SetupError(f"There is no alias {name!r}. Make it with `aviary alias {name} MODEL`.")
    else:
        for each, own in aliases.items():
            say(
                f"{each}: "
                + ", ".join(f"{model} {share / sum(own.values()):.0%}" for model, share in own.items())
            )
        if remove and not aliases:
            say(f"{name}: removed")


def _read_share(argument: str) -> tuple[str, float]:
    model, is_given, text = argument.rpartition("=")
    if not is_given:
        return argument, 1.0
    with suppress(ValueError):
        if 0 <= (share := float(text.removesuffix("%"))) < math.inf:
            return model, share
    raise SetupError(f"{argument}: a share must be a number, as in {model}=90.")


def show_logs(model: str, most: int, address: str | None, *, follow: bool) -> None:
    (service, _), mark = find_service(address), 0
    with suppress(KeyboardInterrupt):
        while True:
            mark, lines = service.administer("logs", model, mark, MOST_LINES if mark else most)
            for line in lines:
                say(line)
            if not follow:
                return
            time.sleep(1)
