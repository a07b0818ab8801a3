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
    typer.Option(envvar="RAY_ADDRESS", help="A service's URL, or a Ray cluster's HOST:PORT or `auto`."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
State = Annotated[
    str | None,
    typer.Option(envvar="AVIARY_STATE", help="A folder or an s3:// URI for what the service stores."),
]
