"""Commands for a running service's keys, teams and usage."""

from datetime import datetime
from typing import Annotated, Any

import typer

from aviary.cli.console import reporting_errors
from aviary.cli.options import Address, Json, State

app = typer.Typer()
keys = typer.Typer(help="Add, list and revoke the API keys of the running service.", no_args_is_help=True)
teams = typer.Typer(help="Manage teams, whose keys share models, limits and a budget.", no_args_is_help=True)
app.add_typer(keys, name="keys")
app.add_typer(teams, name="teams")

Allowed = Annotated[list[str] | None, typer.Option(help="Allow only this model or alias. Repeatable.")]
Limit = Annotated[int | None, typer.Option(min=1)]
Cost = Annotated[
    str | None, typer.Option(metavar="AMOUNT", help="A budget in the currency of the models' prices.")
]
Day = Annotated[datetime | None, typer.Option(formats=["%Y-%m-%d"], help="A day in UTC, included.")]


def _fields_of(context: typer.Context) -> dict[str, Any]:
    """Return the arguments of `aviary keys add` or `aviary teams` as an API key's or a team's fields."""
    given = {name: value for name, value in context.params.items() if name not in ("address", "as_json")}
    return {"models": given.pop("model") or None} | given


@keys.command()
def add(
    context: typer.Context,
    name: str,
    model: Allowed = None,
    team: Annotated[str | None, typer.Option(help="Make it one of this team's keys.")] = None,
    requests_per_minute: Limit = None,
    tokens_per_minute: Limit = None,
    tokens_per_month: Limit = None,
    cost_per_month: Cost = None,
    expires: Annotated[str | None, typer.Option(help="Its last day in UTC, or a time.")] = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Make a key, and print it. It cannot be shown again. From now on, every request needs a key."""
    from aviary.cli.accounts import add_key

    with reporting_errors(as_json=as_json):
        add_key(_fields_of(context), address, as_json=as_json)


@keys.command("list")
def list_keys(address: Address = None, as_json: Json = False) -> None:
    """Show every key, where it comes from, and what it has used this month."""
    from aviary.cli.accounts import show_keys

    with reporting_errors(as_json=as_json):
        show_keys(address, as_json=as_json)


@keys.command()
def revoke(name: str, address: Address = None) -> None:
    """Refuse a key from now on."""
    from aviary.cli.accounts import revoke_key

    with reporting_errors():
        revoke_key(name, address)


@keys.command()
def reset(state: State = None) -> None:
    """Give up a state's keys and teams, so that a service can start on it with none. It needs no service."""
    from aviary.cli.accounts import forget_keys

    with reporting_errors():
        forget_keys(state)


@teams.command("set", help="Make a team, or replace all its limits. What it has used this month stays.")
@teams.command("add", help="Make a team.")
def set_team(
    context: typer.Context,
    name: str,
    model: Allowed = None,
    requests_per_minute: Limit = None,
    tokens_per_minute: Limit = None,
    tokens_per_month: Limit = None,
    cost_per_month: Cost = None,
    address: Address = None,
) -> None:
    from aviary.cli.accounts import set_team

    with reporting_errors():
        set_team(_fields_of(context), address, must_be_new=context.info_name == "add")


@teams.command("list")
def list_teams(address: Address = None, as_json: Json = False) -> None:
    """Show the teams, their keys, and what they have used this month."""
    from aviary.cli.accounts import show_teams

    with reporting_errors(as_json=as_json):
        show_teams(address, as_json=as_json)


@teams.command("remove")
def remove_team(name: str, address: Address = None) -> None:
    """Remove a team that has no keys left."""
    from aviary.cli.accounts import remove_team

    with reporting_errors():
        remove_team(name, address)


@app.command()
def usage(
    since: Day = None,
    until: Day = None,
    key: Annotated[str | None, typer.Option(help="Only the keys of this name.")] = None,
    team: Annotated[str | None, typer.Option(help="Only this team's keys.")] = None,
    model: Annotated[str | None, typer.Option(help="Only this model.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: Json = False,
    address: Address = None,
) -> None:
    """Show requests, tokens and cost by day, key and model."""
    from aviary.cli.accounts import show_usage
    from aviary.service.accounts.usage_index import UsageFilter

    days = (since or datetime.min).date().isoformat(), (until or datetime.max).date().isoformat()
    with reporting_errors(as_json=as_json):
        show_usage(
            UsageFilter(*days, key=key, team=team, model=model), address, as_csv=as_csv, as_json=as_json
        )
