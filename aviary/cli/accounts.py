"""`aviary keys`, `teams` and `usage`."""

import csv
import io
import json
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from aviary.cli.connect import connect
from aviary.cli.console import note, say, say_json, say_table
from aviary.config.document import document_of
from aviary.config.service import (
    ApiKey,
    KeyLimits,
    Label,
    ServiceConfig,
    Team,
    anchor_state,
    digest_key,
    new_secret,
)
from aviary.config.validate import validate
from aviary.service import control
from aviary.service.accounts.kept_keys import reset_keys
from aviary.service.accounts.usage import Usage
from aviary.service.accounts.usage_index import UsageFilter
from aviary.storage.stores import open_store

_QUOTA_COLUMNS = {
    "Models": "models",
    "Requests/min": "requests_per_minute",
    "Tokens/min": "tokens_per_minute",
    "Tokens/month": "tokens_per_month",
    "Tokens used": "tokens_this_month",
    "Cost/month": "cost_per_month",
    "Cost so far": "cost_this_month",
}
_USAGE_COLUMNS = ("day", "key", "model", *Usage._fields, "key_id", "team")


class _NewKey(KeyLimits):
    name: Label


def add_key(given: dict[str, Any], address: str | None, *, as_json: bool) -> None:
    """Create an API key with the name and limits in `given`, and print its secret once."""
    limits, secret = validate(document_of(given, "the key"), _NewKey), new_secret()
    key = ApiKey(digest=digest_key(secret.encode()), **limits.model_dump(exclude_unset=True))
    command = control.AddKey(key)
    added = connect(address)[0].run(command)
    if as_json:
        return say_json(added | {"key": secret})
    note(f"The key of {key.name} is shown only this once:")
    return say(secret)


def revoke_key(name: str, address: str | None) -> None:
    """Revoke the key of this name on the service at `address`."""
    connect(address)[0].run(control.RevokeKey(name))
    say(f"{name}: revoked")


def show_keys(address: str | None, *, as_json: bool) -> None:
    """Print the service's keys, with their limits and this month's usage."""
    keys = connect(address)[0].run(control.ListKeys())
    if as_json:
        return say_json({"keys": keys})
    columns = {"Name": "name", "Id": "id", "State": "state", "Source": "source", "Team": "team"}
    return _say_rows(columns | _QUOTA_COLUMNS | {"Expires": "expires"}, keys)


def forget_keys(state: str | None) -> None:
    """Back up and clear the API keys and teams stored at `state`, so a service can start with none.

    `state` is the service's data folder or s3:// URI. No service needs to be running.
    """
    location = ServiceConfig(state=anchor_state(state)).state_location
    reset_keys(open_store(location), control.local_actor())
    say(f"The keys and teams in {location} are set aside. A service can now start there with none.")


def set_team(given: dict[str, Any], address: str | None, *, must_be_new: bool) -> None:
    """Create or replace a team with the name and limits in `given`. `must_be_new` forbids replacing one."""
    team = validate(document_of(given, "the team"), Team)
    connect(address)[0].run(control.SetTeam(team, must_be_new))
    say(f"{team.name}: {'added' if must_be_new else 'set'}")


def remove_team(name: str, address: str | None) -> None:
    connect(address)[0].run(control.RemoveTeam(name))
    say(f"{name}: removed")


def show_teams(address: str | None, *, as_json: bool) -> None:
    """Print the service's teams, with their keys, limits and this month's usage."""
    teams = connect(address)[0].run(control.ListTeams())
    if as_json:
        return say_json({"teams": teams})
    rows = [team | {"keys": ", ".join(team["keys"])} for team in teams]
    return _say_rows({"Name": "name", "Source": "source", "Keys": "keys"} | _QUOTA_COLUMNS, rows)


def show_usage(wanted: UsageFilter, address: str | None, *, as_csv: bool, as_json: bool) -> None:
    """Print the usage rows that match `wanted`, as JSON, CSV or a table with totals."""
    text = connect(address)[0].run(control.ReadUsage(wanted))
    if as_json:
        return say_json({"usage": json.loads(text)})
    rows = json.loads(text, parse_float=Decimal)
    if as_csv:
        cells = ([_as_cell(row[name]) for name in _USAGE_COLUMNS] for row in rows)
        csv.writer(table := io.StringIO(), lineterminator="\n").writerows([_USAGE_COLUMNS, *cells])
        return say(table.getvalue().removesuffix("\n"))
    totals = {"day": "Total"} | {name: sum(row[name] for row in rows) for name in Usage._fields}
    return _say_rows({name.replace("_", " ").capitalize(): name for name in _USAGE_COLUMNS}, [*rows, totals])


def _say_rows(columns: dict[str, str], rows: Sequence[dict[str, Any]]) -> None:
    """Print `rows` as a table, with `columns` mapping headings to fields. Empty columns are left out."""
    shown = [
        row | {"models": "all" if row.get("models") is None else ", ".join(row["models"])} for row in rows
    ]
    columns = {
        heading: name for heading, name in columns.items() if not rows or any(row.get(name) for row in shown)
    }
    say_table(list(columns), ([_plain(row.get(name)) for name in columns.values()] for row in shown))


def _plain(value: object) -> object:
    """Format an amount of money with no exponent. Other values are unchanged."""
    return f"{Decimal(str(value)).normalize():f}" if isinstance(value, float | Decimal) else value


def _as_cell(value: object) -> object:
    """Return a value as a CSV cell, with a leading ' on text that a spreadsheet would run as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else _plain(value)
