"""Commands for a running service's aliases and logs, and for this machine's weights."""

from typing import Annotated

import typer

from aviary.cli.console import reporting_errors
from aviary.cli.options import Address, Json

app = typer.Typer()


@app.command()
def alias(
    name: Annotated[str | None, typer.Argument()] = None,
    models: Annotated[list[str] | None, typer.Argument(metavar="[MODEL[=SHARE]]...")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the alias.")] = False,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Give a model a stable name, or split one over several. With no model, list the aliases."""
    from aviary.cli.aliases import manage_alias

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
    from aviary.cli.logs import show_logs

    with reporting_errors():
        show_logs(model_id, lines, address, follow=follow)


@app.command()
def audit(
    lines: Annotated[int, typer.Option("--lines", "-n", min=1, help="How many of the latest.")] = 100,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Show who changed which model, key, team or alias, and when."""
    from aviary.cli.logs import show_audit

    with reporting_errors(as_json=as_json):
        show_audit(lines, address, as_json=as_json)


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
        if action == "prune":
            prune_cache(unused_days, as_json=as_json)
        else:
            show_cache(as_json=as_json)
