"""The `aviary` command. Each subcommand imports what it needs, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer

from aviary.cli.console import reporting_errors

app = typer.Typer(
    help="Serve many language models from one OpenAI-compatible endpoint.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # Its tracebacks show local variables, which may be secrets.
)

Models = Annotated[
    list[str],
    typer.Option(
        "--model", "-m", help="A YAML file, a folder of them, a Hub id or a model folder. Repeatable."
    ),
]
Address = Annotated[
    str | None,
    typer.Option(envvar="RAY_ADDRESS", help="A Ray cluster's HOST:PORT or `auto`, or a local service's URL."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command()
def run(
    model: Models,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    address: Address = None,
    blocking: Annotated[bool, typer.Option(help="Stay in the foreground, or return once deployed.")] = True,
    api_keys: Annotated[
        Path | None, typer.Option(envvar="AVIARY_API_KEYS_FILE", help="A YAML file of keys and their limits.")
    ] = None,
    cors_origin: Annotated[
        list[str] | None, typer.Option(help="Let this origin's pages call. Repeatable.")
    ] = None,
    routers: Annotated[int, typer.Option(min=1, max=64, help="How many router replicas.")] = 1,
    max_body_bytes: Annotated[int, typer.Option(min=1, max=2**30)] = 16_000_000,
    keep_alive_s: Annotated[
        float, typer.Option(min=0.1, max=3600, help="Between comments in a stream.")
    ] = 10,
    drain_s: Annotated[float, typer.Option(min=0, help="How long requests may go on after SIGTERM.")] = 20,
    profile: Annotated[
        Path | None, typer.Option(file_okay=False, help="Save a trace of each engine's steps in this folder.")
    ] = None,
) -> None:
    """Serve models. Without --address, on a private cluster that listens on loopback."""
    from aviary.cli.run import run_service
    from aviary.config.service import ServiceConfig, load_keys

    with reporting_errors():
        settings = ServiceConfig(
            keys=load_keys(api_keys),
            cors_origins=tuple(cors_origin or ()),
            routers=routers,
            max_body_bytes=max_body_bytes,
            keep_alive_s=keep_alive_s,
        )
        run_service(
            model,
            settings,
            host=host,
            port=port,
            address=address,
            blocking=blocking,
            drain_s=drain_s,
            profile=profile,
        )


@app.command()
def check(
    model: Models,
    address: Address = None,
    config_only: Annotated[
        bool, typer.Option("--config-only", help="Read the files, and nothing else.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Say whether models are valid and fit the cluster. Downloads no weights."""
    from aviary.cli.check import check_files

    with reporting_errors(as_json=as_json):
        check_files(model, address, config_only=config_only, as_json=as_json)


@app.command()
def apply(
    model: Models,
    address: Address = None,
    force: Annotated[
        bool, typer.Option("--force", help="Roll over even if the file has not changed.")
    ] = False,
) -> None:
    """Add models to the running service, or roll them over without dropping a request."""
    from aviary.cli.manage import apply_models

    with reporting_errors():
        apply_models(model, address, force=force)


@app.command()
def remove(model_id: str, address: Address = None) -> None:
    """Let a model's requests finish, and remove it."""
    from aviary.cli.manage import remove_model

    with reporting_errors():
        remove_model(model_id, address)


@app.command()
def status(address: Address = None, as_json: Json = False) -> None:
    """Show the models, their workers and their load."""
    from aviary.cli.manage import show_status

    with reporting_errors(as_json=as_json):
        show_status(address, as_json=as_json)


@app.command()
def shutdown(
    address: Address = None,
    drain_s: Annotated[
        float | None, typer.Option(min=0, help="Wait less than each model's graceful_shutdown_timeout_s.")
    ] = None,
) -> None:
    """Let requests finish, and stop Aviary. Other Serve apps keep running."""
    from aviary.cli.manage import shut_down

    with reporting_errors():
        shut_down(address, drain_s)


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
