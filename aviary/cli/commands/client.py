"""Commands that call a running service."""

from typing import Annotated

import typer

from aviary.cli.console import reporting_errors
from aviary.cli.options import Json

app = typer.Typer()


@app.command()
def bench(
    url: Annotated[
        str, typer.Option(envvar="AVIARY_URL", help="With or without /v1.")
    ] = "http://127.0.0.1:8000",
    model: Annotated[
        str | None, typer.Option("--model", "-m", help="By default, the only one there is.")
    ] = None,
    workload: Annotated[str, typer.Option(help="single, chat, prefix or prefill.")] = "chat",
    concurrency: Annotated[str | None, typer.Option(help="Clients, or a sweep such as 1,4,16.")] = None,
    requests: Annotated[int | None, typer.Option(min=1, max=100_000, help="For each concurrency.")] = None,
    prompt_tokens: Annotated[str | None, typer.Option(help="A number, or a range such as 16-128.")] = None,
    output_tokens: Annotated[str | None, typer.Option(help="A number, or a range.")] = None,
    seed: Annotated[
        int | None, typer.Option(help="For the prompts. Used twice, it hits the prefix cache.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(envvar="AVIARY_API_KEY")] = None,
    as_json: Json = False,
) -> None:
    """Load any OpenAI-compatible server, and report its throughput and latency."""
    from aviary.bench.workloads import plan_sweep
    from aviary.cli.bench import run_bench

    with reporting_errors(as_json=as_json):
        sweep = plan_sweep(workload, concurrency, requests, prompt_tokens, output_tokens)
        run_bench(url, model, api_key, sweep, seed, as_json=as_json)
