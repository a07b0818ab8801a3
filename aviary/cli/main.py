"""The `aviary` command."""

import typer

from aviary.cli.commands import client, deploy, offline, service

app = typer.Typer(
    help="Serve many language models from one OpenAI-compatible endpoint.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # Its tracebacks show local variables, which may be secrets.
)

for commands in (service, client, offline, deploy):
    app.add_typer(commands.app)
