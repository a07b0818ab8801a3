"""`aviary apply`, `remove`, `rollback`, `status` and `shutdown`."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from aviary.cli.connect import admin_credential, connect
from aviary.cli.console import Narrator, note, say, say_json, say_table
from aviary.cluster.environment import read_credentials
from aviary.cluster.upstream_keys import read_upstream_keys
from aviary.config.loader import load_models
from aviary.config.schema import ModelConfig
from aviary.machine import format_bytes
from aviary.service.control import ApplyModels, Command, GetStatus, RemoveModels, RollBack, run_watching
from aviary.service.models.models import Applied


def apply_models(
    arguments: Sequence[str], address: str | None, *, force: bool, prune: bool, dry_run: bool
) -> None:
    """Load model files and apply them to the running service, printing the progress and outcomes."""
    disabled: list[str] = []
    configs = tuple(load_models(arguments, on_disabled=disabled.append))
    command = ApplyModels(
        configs=configs, force=force, prune=prune, dry_run=dry_run, credentials=_credentials(address, configs)
    )
    applied = _change_models(command, address, dry_run=dry_run)
    # One model's file says nothing of the others. A folder of files is taken for the whole list.
    has_folder = any(
        Path(argument).is_dir() and not Path(argument, "config.json").exists() for argument in arguments
    )
    for model in applied.unlisted:
        if has_folder or model in disabled:
            cause = "its file has `enabled: false`" if model in disabled else "the files do not have it"
            note(f"Note: {model} stays, though {cause}. --prune or `aviary remove` removes it.")


def roll_back(name: str, address: str | None) -> None:
    """Return a model or an alias to its previous version, and print the outcome."""
    _change_models(RollBack(name, _credentials(address)), address)


def remove_models(models: Sequence[str], address: str | None) -> None:
    """Remove models from the running service, and print the outcomes."""
    _report(connect(address)[0].run(RemoveModels(tuple(models))))


def shut_down(address: str | None, drain_s: float | None) -> None:
    """Stop the service after draining requests for up to `drain_s`. Wait for a local one's process to end."""
    control, record = connect(address)
    control.shut_down(drain_s)
    while record and record.is_alive():  # A private cluster's owner now ends it.
        time.sleep(0.1)
    say("Aviary has stopped.")


def show_status(address: str | None, *, as_json: bool) -> None:
    """Print the service's models, replicas and workers."""
    control, record = connect(address)
    status = control.run(GetStatus()) | ({"logs": record.logs} if record and record.logs else {})
    if as_json:
        say_json(status)
    else:
        _print_table(status)


def _credentials(address: str | None, configs: Sequence[ModelConfig] = ()) -> dict[str, str]:
    """Return this user's Hub, AWS and upstream credentials, or {} for a service managed over HTTP."""
    return {} if admin_credential(address) else read_credentials() | read_upstream_keys(configs)


def _change_models(command: Command[Applied], address: str | None, *, dry_run: bool = False) -> Applied:
    """Run a command that changes models, printing replicas' progress and then the outcomes."""
    control, _ = connect(address)
    applied = run_watching(control, command, Narrator(known=control.run(GetStatus())))
    _report(applied, dry_run=dry_run)
    return applied


def _report(applied: Applied, *, dry_run: bool = False) -> None:
    """Print the result of applying, removing or rolling back models, and raise if any part failed."""
    for line in applied.notes:
        note(f"Note: {line}")
    for name, outcome in applied.outcomes.items():
        say(f"{name}: would be {outcome}" if dry_run and outcome != "unchanged" else f"{name}: {outcome}")
    applied.raise_failure()


def _print_table(status: dict[str, Any]) -> None:
    """Print a service's status as a table with a row for each worker, then details and problems."""
    headings = ("Model", "State", "Running", "Queued", "Rank", "PID", "Node", "Kernels", "Weights")
    table: list[list[object]] = []
    details = [f"The app {app} has yet to start: {cause}" for app, cause in status["delays"].items()]
    for model, description in status["models"].items():
        replicas = description["replicas"] + description["rollover_replicas"]
        rows: list[list[object]] = [] if replicas else [[model, description["state"]]]
        for replica in replicas:
            state = "idle" if description["state"] == "idle" else replica["state"]
            head = [model, state, replica["load"]["running"], replica["load"]["queued"]]
            tails = [
                [
                    worker["rank"],
                    worker["pid"],
                    worker["node"][:8],
                    worker["kernels"],
                    format_bytes(worker["weight_bytes"]),
                ]
                for worker in replica["workers"]
            ]
            rows += [(head if rank == 0 else [""] * 4) + tail for rank, tail in enumerate(tails or [[]])]
            details += [f"{model}: {replica['detail']}"] if replica["detail"] else []
        table += rows
        checkpoint, revision = description["checkpoint"], description["revision"]
        remote = description["remote"] or {}
        where = remote.get("url") or revision
        details += [f"{model} is {checkpoint}" + (f" at {where}" if where else "")]
        details += filter(None, [remote.get("detail")])
    say(f"Serving at {status['url']}" + (f", with logs in {status['logs']}" if "logs" in status else ""))
    say_table(headings, table)
    for line in [*details, *(f"Problem: {problem}" for problem in status["problems"])]:
        say(line)
