"""The `aviary` command."""

from typing import Annotated

import typer

from aviary.cli.commands import accounts, admin, client, deploy, offline, service

app = typer.Typer(
    help="Serve many language models from one OpenAI-compatible endpoint.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # Its tracebacks show local variables, which may be secrets.
)


def _show_version(is_asked: bool) -> None:
    """Print the version and exit, if --version was given."""
    if is_asked:
        from importlib.metadata import version

        print(f"aviary {version('aviary-serve')}")
        raise typer.Exit


@app.callback()
def _main(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


for commands in (service, accounts, admin, client, offline, deploy):
    app.add_typer(commands.app)
