"""Commands that need no service."""

from pathlib import Path
from typing import Annotated

import typer

from aviary.cli.console import reporting_errors
from aviary.cli.options import Address

app = typer.Typer()


@app.command()
def batch(
    model: Annotated[str, typer.Option("--model", "-m", help="A YAML file, a Hub id or a model folder.")],
    input_file: Annotated[
        str, typer.Option("--input", "-i", help="JSONL, JSON, CSV, Parquet or text; a path or an s3:// URI.")
    ],
    output: Annotated[
        str, typer.Option("--output", "-o", help="A path or an s3:// URI: .jsonl, .json or .parquet.")
    ],
    instances: Annotated[int, typer.Option(min=1, max=1024, help="How many engines.")] = 1,
    column: Annotated[
        str | None, typer.Option(help="The column of the prompts, if not `prompt` or `messages`.")
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Take each text as a user's message, in the chat template.")
    ] = False,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    param: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE", help="Any other request field. VALUE is JSON or text. Repeatable."
        ),
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(help="Of an input that is not Unicode, as in cp1252.")
    ] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Discard the rows of an earlier run.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an output file that this job did not write.")
    ] = False,
    address: Address = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Answer a file of prompts. Run it again after an interruption, and it goes on where it was."""
    from aviary.batch.job import BatchJob
    from aviary.cli.batch import read_parameters, run_batch

    with reporting_errors(as_json=as_json):
        named = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "seed": seed}
        job = BatchJob(
            model=model,
            input=input_file,
            output=output,
            parameters=read_parameters(named, param or []),
            instances=instances,
            column=column,
            chat=chat,
            encoding=encoding,
            restart=restart,
            overwrite=overwrite,
            address=address,
        )
        run_batch(job, as_json=as_json)


@app.command()
def quantize(
    model: Annotated[str, typer.Option("--model", "-m", help="A YAML file, a Hub id or a model folder.")],
    text: Annotated[Path, typer.Option(help="A text file to calibrate on, like what the model will read.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")],
    tokens: Annotated[int, typer.Option(min=2048, max=1 << 19, help="How much of the text to use.")] = 16384,
) -> None:
    """Save a model with 4-bit weights, which are more accurate than those of `--quantize int4`."""
    from aviary.cli.quantize import quantize_model

    with reporting_errors():
        quantize_model(model, text, output, tokens)
