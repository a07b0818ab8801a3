"""Commands for a running service's keys, names, usage and logs, and for this machine's weights."""

from datetime import datetime
from typing import Annotated

import typer

from aviary.cli.console import reporting_errors
from aviary.cli.options import Address, Json

app = typer.Typer()
keys = typer.Typer(help="Add, list and revoke the API keys of the running service.", no_args_is_help=True)
app.add_typer(keys, name="keys")

Limit = Annotated[int | None, typer.Option(min=1)]
Day = Annotated[datetime | None, typer.Option(formats=["%Y-%m-%d"], help="A day in UTC, included.")]


@keys.command()
def add(
    name: str,
    model: Annotated[
        list[str] | None, typer.Option(help="Allow only this model or alias. Repeatable.")
    ] = None,
    requests_per_minute: Limit = None,
    tokens_per_minute: Limit = None,
    tokens_per_month: Limit = None,
    expires: Annotated[str | None, typer.Option(help="Its last day in UTC, or a time.")] = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Make a key, and print it. It cannot be shown again. From now on, every request needs a key."""
    from aviary.cli.admin import add_key

    rates = {"requests_per_minute": requests_per_minute, "tokens_per_minute": tokens_per_minute}
    limits = rates | {"name": name, "models": model, "tokens_per_month": tokens_per_month, "expires": expires}
    with reporting_errors(as_json=as_json):
        add_key(limits, address, as_json=as_json)


@keys.command("list")
def list_keys(address: Address = None, as_json: Json = False) -> None:
    """Show the keys that `add` has made."""
    from aviary.cli.admin import show_keys

    with reporting_errors(as_json=as_json):
        show_keys(address, as_json=as_json)


@keys.command()
def revoke(name: str, address: Address = None) -> None:
    """Refuse a key from now on."""
    from aviary.cli.admin import revoke_key

    with reporting_errors():
        revoke_key(name, address)


@app.command()
def usage(
    since: Day = None,
    until: Day = None,
    key: Annotated[str | None, typer.Option(help="Only the key of this name.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: Json = False,
    address: Address = None,
) -> None:
    """Show requests and tokens by day, key and model."""
    from aviary.cli.admin import show_usage

    days = (since or datetime.min).date().isoformat(), (until or datetime.max).date().isoformat()
    with reporting_errors(as_json=as_json):
        show_usage(*days, key, address, as_csv=as_csv, as_json=as_json)


@app.command()
def alias(
    name: Annotated[str | None, typer.Argument()] = None,
    models: Annotated[list[str] | None, typer.Argument(metavar="[MODEL[=SHARE]]...")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the alias.")] = False,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Give a model a stable name, or split one over several. With no model, list the aliases."""
    from aviary.cli.admin import manage_alias

    with reporting_errors(as_json=as_json):
        manage_alias(name, models or [], address, remove=remove, as_json=as_json)


@app.command()
def logs(
    model_id: str,
    lines: Annotated[int, typer.Option("--lines", "-n", min=1, help="How many of the latest.")] = 100,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on as new ones come.")] = False,
    address: Address = None,
) -> None:
    """Show a model's requests, and what happened to its replicas."""
    from aviary.cli.admin import show_logs

    with reporting_errors():
        show_logs(model_id, lines, address, follow=follow)


@app.command()
def pull(models: Annotated[list[str], typer.Argument(help="What `run --model` takes.")]) -> None:
    """Download models' weights to this machine."""
    from aviary.cli.cache import pull_models

    with reporting_errors():
        pull_models(models)


@app.command()
def cache(
    action: Annotated[str, typer.Argument(metavar="[list|prune]")] = "list",
    unused_days: Annotated[
        float, typer.Option(min=0, help="Prune only what has not been used for so long.")
    ] = 0,
    as_json: Json = False,
) -> None:
    """Show what models take on this machine's disk. `prune` deletes the caches, which are made again."""
    from aviary.cli.cache import prune_cache, show_cache

    if action not in ("list", "prune"):
        raise typer.BadParameter("must be list or prune")
    with reporting_errors(as_json=as_json):
        prune_cache(unused_days, as_json=as_json) if action == "prune" else show_cache(as_json=as_json)
