"""Commands that start and manage a service."""

import re
from pathlib import Path
from typing import Annotated, Literal

import typer

from aviary.cli.console import reporting_errors
from aviary.cli.options import Address, Json, Models, OptionalModels, State
from aviary.errors import SetupError

app = typer.Typer()

_MODEL = "Model settings"


def run(
    context: typer.Context,
    words: Annotated[
        list[str] | None, typer.Argument(metavar="[MODEL]...", help="As --model. vLLM's flags may follow.")
    ] = None,
    model: OptionalModels = None,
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
    router_nodes: Annotated[
        str | None,
        typer.Option(help="Where routers run: head, any, or a Ray resource of which each takes one."),
    ] = None,
    tls_cert: Annotated[
        Path | None,
        typer.Option(
            "--tls-cert",
            "--ssl-certfile",
            envvar="AVIARY_TLS_CERT",
            help="Serve HTTPS with this PEM certificate. It is read again when it changes.",
        ),
    ] = None,
    tls_key: Annotated[
        Path | None,
        typer.Option(
            "--tls-key",
            "--ssl-keyfile",
            envvar="AVIARY_TLS_KEY",
            help="Its private key, unless that is in the same file.",
        ),
    ] = None,
    max_body_bytes: Annotated[int, typer.Option(min=1, max=2**30)] = 16_000_000,
    keep_alive_s: Annotated[
        float, typer.Option(min=0.1, max=3600, help="Between comments in a stream.")
    ] = 10,
    drain_s: Annotated[float, typer.Option(min=0, help="How long requests may go on after SIGTERM.")] = 20,
    profile: Annotated[
        Path | None, typer.Option(file_okay=False, help="Save a trace of each engine's steps in this folder.")
    ] = None,
    state: State = None,
    service_name: Annotated[
        str | None,
        typer.Option(
            envvar="AVIARY_SERVICE_NAME", help="The state keeps its models under this. By default, port-PORT."
        ),
    ] = None,
    restore: Annotated[
        bool, typer.Option("--restore", help="Serve the kept models too, beside those that are named.")
    ] = False,
    allow_anonymous: Annotated[
        bool,
        typer.Option(
            "--allow-anonymous",
            envvar="AVIARY_ALLOW_ANONYMOUS",
            help="Serve a network with no keys, on purpose.",
        ),
    ] = False,
    allowed_host: Annotated[
        list[str] | None, typer.Option(help="With no keys, answer to this host name too. Repeatable.")
    ] = None,
    admin_allow: Annotated[
        list[str] | None,
        typer.Option(
            help="Let model files sent over HTTP use this guarded key, folder or VARIABLE=URL. Repeatable."
        ),
    ] = None,
    max_upload_bytes: Annotated[int, typer.Option(min=1, max=2**31 - 1)] = 200_000_000,
    grpc_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Also answer JetStream's gRPC calls, on this port.")
    ] = None,
    log_format: Annotated[
        Literal["text", "json"], typer.Option(envvar="AVIARY_LOG_FORMAT", help="Of each request's line.")
    ] = "text",
    strict_requests: Annotated[
        bool, typer.Option("--strict-requests", help="Refuse a request that has a field which is not known.")
    ] = False,
    image_host: Annotated[
        list[str] | None,
        typer.Option(help="Fetch images from this host, when a request links them. Repeatable."),
    ] = None,
    embedded: Annotated[
        bool, typer.Option("--embedded", help="Run one replica of each model on this machine, without Ray.")
    ] = False,
    on_demand: Annotated[
        bool, typer.Option("--on-demand", help="Load each model at its first request.")
    ] = False,
    on_demand_gb: Annotated[
        float | None,
        typer.Option(
            min=0.001, help="The memory that those may hold together. By default 80% of what is free."
        ),
    ] = None,
    context_tokens: Annotated[
        int | None,
        typer.Option(
            "--context", min=2, help="The most tokens of a prompt and its answer.", rich_help_panel=_MODEL
        ),
    ] = None,
    quantize: Annotated[Literal["int8", "int4"] | None, typer.Option(rich_help_panel=_MODEL)] = None,
    dtype: Annotated[
        str | None, typer.Option(help="bfloat16, float16 or float32.", rich_help_panel=_MODEL)
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="The id that requests use.", rich_help_panel=_MODEL)
    ] = None,
    alias: Annotated[
        list[str] | None, typer.Option(help="Another name. Repeatable.", rich_help_panel=_MODEL)
    ] = None,
    tensor_parallel: Annotated[
        int | None, typer.Option(min=1, help="Workers to shard over.", rich_help_panel=_MODEL)
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="Any key of a model file. Repeatable.", rich_help_panel=_MODEL
        ),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="vLLM's or LiteLLM's config.yaml.", rich_help_panel=_MODEL)
    ] = None,
) -> None:
    """Serve models, or with none those that were serving last. Without --address, on a private cluster."""
    from aviary.cli.run import run_service
    from aviary.cli.settings import Arguments, read_state
    from aviary.config.key_file import key_file_settings
    from aviary.config.service import (
        ServiceConfig,
        admin_digests,
        anchor_state,
        environment_keys,
        read_telemetry,
    )

    with reporting_errors():
        given = Arguments(context, [*(model or ()), *(words or ())], config)
        host, port = given.unless_flagged("host", host, str), given.unless_flagged("port", port, int)
        keys, origins = given.take_api_keys(), given.take_list("allowed_origins")
        settings = ServiceConfig(
            host=host,
            service_name=_check_service_name(service_name or f"port-{port}"),
            keys=environment_keys(*keys),
            **key_file_settings(api_keys),
            **admin_digests(),
            allow_anonymous=allow_anonymous,
            allowed_hosts=tuple(allowed_host or ()),
            admin_allow=tuple(admin_allow or ()),
            cors_origins=(*(cors_origin or ()), *origins),
            image_hosts=tuple(image_host or ()),
            routers=routers,
            router_nodes=router_nodes,
            tls_cert=_anchor_file(given.unless_flagged("ssl_certfile", str(tls_cert or ""), str, "tls_cert")),
            tls_key=_anchor_file(given.unless_flagged("ssl_keyfile", str(tls_key or ""), str, "tls_key")),
            on_demand_gb=on_demand_gb,
            max_body_bytes=max_body_bytes,
            keep_alive_s=keep_alive_s,
            state=anchor_state(state),
            max_upload_bytes=max_upload_bytes,
            grpc_port=grpc_port,
            log_format=log_format,
            strict_requests=strict_requests,
            telemetry=read_telemetry(),
        )
        given.add(max_model_len=context_tokens, dtype=dtype, tensor_parallel_size=tensor_parallel)
        settings, kept = read_state(settings, is_bare=not given.names_models, restore=restore)
        named, kept = given.models(kept, name, alias or (), quantize, assignments or (), on_demand)
        run_service(
            named,
            kept,
            settings,
            port=port,
            address=address,
            blocking=blocking,
            drain_s=drain_s,
            profile=profile,
            embedded=embedded,
        )


def _anchor_file(path: str) -> str | None:
    """Return a path made absolute for the routers, or None if it is empty.

    Symlinks are not resolved, since certificates are renewed by moving them.
    """
    return str(Path(path).expanduser().absolute()) if path else None


def _check_service_name(name: str) -> str:
    """Return the name, or raise SetupError unless it is a valid --service-name."""
    if not re.fullmatch(r"\w[\w-]{0,62}", name, re.ASCII):
        raise SetupError("--service-name must be 1 to 63 letters, digits, underscores and hyphens.")
    return name


_WITH_VLLMS_FLAGS = {"ignore_unknown_options": True}
app.command(context_settings=_WITH_VLLMS_FLAGS)(run)
app.command("serve", context_settings=_WITH_VLLMS_FLAGS, help="The same as `run`.")(run)


@app.command()
def check(
    model: OptionalModels = None,
    address: Address = None,
    api_keys: Annotated[Path | None, typer.Option(help="Check this key file.")] = None,
    gpus: Annotated[
        bool, typer.Option("--gpus", help="Run a collective between the free GPUs, and say what is wrong.")
    ] = False,
    config_only: Annotated[
        bool, typer.Option("--config-only", help="Read the files, and nothing else.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Say whether models are valid and fit the cluster. Downloads no weights."""
    from aviary.cli.check import check_files, check_gpus, check_key_file

    with reporting_errors(as_json=as_json):
        if bool(model or api_keys) == gpus:
            raise SetupError("Give either --model or --gpus, or --api-keys.")
        if api_keys:
            check_key_file(api_keys, as_json=as_json, is_alone=not model)
        if model:
            check_files(model, address, config_only=config_only, as_json=as_json)
        if gpus:
            check_gpus(address, as_json=as_json)


@app.command()
def apply(
    model: Models,
    address: Address = None,
    force: Annotated[
        bool, typer.Option("--force", help="Roll over even if the file has not changed.")
    ] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Remove the models that the files do not have.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be done.")] = False,
) -> None:
    """Add models to the running service, or roll them over without dropping a request."""
    from aviary.cli.manage import apply_models

    with reporting_errors():
        apply_models(model, address, force=force, prune=prune, dry_run=dry_run)


@app.command()
def remove(model_id: list[str], address: Address = None) -> None:
    """Let models' requests finish, and remove them."""
    from aviary.cli.manage import remove_models

    with reporting_errors():
        remove_models(model_id, address)


@app.command()
def rollback(model_id: str, address: Address = None) -> None:
    """Give a model the version that it had before, or an alias the models that it had."""
    from aviary.cli.manage import roll_back

    with reporting_errors():
        roll_back(model_id, address)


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
