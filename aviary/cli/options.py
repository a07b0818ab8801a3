"""Options that several commands take."""

from typing import Annotated

import typer

_MODEL = typer.Option(
    "--model", "-m", help="A YAML file, a folder of them, a Hub id or a model folder. Repeatable."
)
Models = Annotated[list[str], _MODEL]
OptionalModels = Annotated[list[str] | None, _MODEL]
Address = Annotated[
    str | None,
    typer.Option(envvar="RAY_ADDRESS", help="A Ray cluster's HOST:PORT or `auto`, or a local service's URL."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
