"""Commands that need no service."""

import typer

app = typer.Typer()
