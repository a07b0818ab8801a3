"""Commands that print files for other tools."""

import typer

app = typer.Typer()
