"""`aviary check`."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aviary.cli.connect import admin_credential, connect
from aviary.cli.console import note, say, say_json
from aviary.cluster.records import ServiceRecord, find_record
from aviary.config.key_file import read_key_file
from aviary.config.loader import LoadedFile, read_models
from aviary.config.schema import ModelConfig
from aviary.errors import SetupError
from aviary.machine import format_bytes
from aviary.service.control import ApplyModels, ListVersions

if TYPE_CHECKING:
    from aviary.cluster.preflight import Preflight
    from aviary.engine.footprint import Footprint


def check_files(arguments: Sequence[str], address: str | None, *, config_only: bool, as_json: bool) -> None:
    """Validate model files and print the findings. Unless `config_only`, check that they fit the hardware."""
    loaded = read_models(arguments)
    configs = [model.config for model in loaded]
    models = {model.config.model_id: _describe(model) for model in loaded}
    if not as_json:  # First, since a translated key may be why a model does not fit.
        for each in loaded:
            _say_translation(each)
    if admin_credential(address) and not config_only:
        return _check_over_http(configs, address, models, as_json=as_json)
    try:
        notes = [] if config_only else _check_fit(configs, address, models)
    except SetupError as error:
        if not as_json:
            raise
        for config in configs:
            models[config.model_id] |= {} if config.is_remote else _read_config_alone(config)
        say_json({"ok": False, "error": str(error), "models": models})
        note(f"Error: {error}")
        raise SystemExit(1) from None
    if as_json:
        return say_json({"ok": True, "models": models, "notes": notes})
    for model, found in models.items():
        if config_only:
            say(f"{model}: valid")
        elif remote := found["config"]["engine_config"]["remote"]:
            say(f"{model}: valid. It is on {remote['url']}, which has not been asked.")
        else:
            sizes = " + ".join(map(format_bytes, found["worker_bytes"]))
            say(f"{model}: fits. Context: {found['context']} tokens. Memory for each replica: {sizes}.")
            say(f"  Runner: {found['runner']}, because {found['runner_reason']}")
            say(f"  Path: {found['path']}")
            if found["weight_format"] != "plain":
                say(f"  Weights: {found['weight_format']}")
            if found["lacks"]:
                say(f"  Lacks: {', '.join(found['lacks'])}")
            if chat := found.get("chat"):
                say(f"  Tool calls: {chat['tool_format']}, such as {chat['tool_call']!r}")
                say(f"  Reasoning: {chat['reasoning'] or 'none known'}")
    for line in notes:
        note(f"Note: {line}")
    return None


def check_key_file(path: Path, *, as_json: bool, is_alone: bool) -> None:
    """Validate an API key file, and print how many keys and teams it has.

    With `as_json` it prints only if `is_alone`, which means that the command checks no model.
    """
    content = read_key_file(path)
    if not as_json:
        say(f"{path}: valid. Keys: {len(content.keys)}. Teams: {len(content.teams)}.")
    elif is_alone:
        say_json({"ok": True, "keys": len(content.keys), "teams": len(content.teams)})


def check_gpus(address: str | None, *, as_json: bool) -> None:
    """Test an all-reduce on this machine's or the cluster's GPUs, and exit 1 on any problem."""
    from aviary.cluster.capacity import visible_gpus
    from aviary.cluster.connection import join_cluster
    from aviary.workers.gpu_check import check_cluster, check_this_machine

    findings = check_cluster() if address and join_cluster(address)[0] else check_this_machine(visible_gpus())
    is_ok = not any(finding.problem for finding in findings)
    if as_json:
        say_json({"ok": is_ok, "gpus": [finding._asdict() for finding in findings]})
    for finding in () if as_json else findings:
        works = f"{finding.name}, works. An all-reduce takes {finding.gb_per_s:.1f} GB/s."
        say(f"{finding.host}, GPU {finding.gpu}: {finding.problem or works}")
    if not is_ok:
        raise SystemExit(1)


def _describe(model: LoadedFile) -> dict[str, Any]:
    """Return a model's `aviary check` entry: its non-secret config, source format and translated keys."""
    changes = [{"key": change.key, "change": change.what} for change in model.changes]
    return {"config": model.config.public(), "dialect": model.dialect, "translated": changes}


def _say_translation(model: LoadedFile) -> None:
    """Print how another tool's config was translated, by section. A native file prints nothing."""
    if not model.dialect:
        return
    sections: defaultdict[str, list[str]] = defaultdict(list)
    for change in model.changes:
        section, _, name = change.key.rpartition(".")
        sections[section].append(f"{name} {change.what}")
    say(f"{model.config.model_id}: translated from {model.dialect}")
    for section, lines in sorted(sections.items()):
        say("\n    ".join([f"  {section or 'top level'}", *lines]))


def _check_over_http(
    configs: Sequence[ModelConfig], address: str | None, models: dict[str, dict[str, Any]], *, as_json: bool
) -> None:
    """Have a remote service check the models, by a dry run of apply, and print the result."""
    plan = connect(address)[0].run(ApplyModels(configs=tuple(configs), dry_run=True))
    if as_json:
        return say_json({"ok": True, "models": models, "notes": plan.notes})
    for line in plan.notes:
        note(f"Note: {line}")
    return say("\n".join(f"{model}: fits." for model in plan.outcomes))


def _check_fit(
    configs: Sequence[ModelConfig], address: str | None, models: dict[str, dict[str, Any]]
) -> list[str]:
    """Raise SetupError unless the models fit the cluster or this machine. Return notes for the user.

    Each local model's runner, memory, context length and chat formats are added to its entry in `models`.
    """
    preflight = _preflight(configs, address)
    for version in preflight.versions:
        if version.config.is_remote:
            continue
        footprint = version.footprint
        assert footprint
        if footprint.missing_extra:
            raise SetupError(f"{version.config.model_id}: {footprint.missing_extra}")
        chat = _describe_chat(version.config) if footprint.task == "chat" else None
        model, runner = version.config.model_id, version.config.engine_config.runner
        models[model] |= {"runner": runner, "runner_reason": preflight.runner_reasons[model]}
        models[model] |= _describe_footprint(footprint) | {"chat": chat}
    return preflight.notes


def _describe_footprint(footprint: "Footprint") -> dict[str, Any]:
    """Return a model's context, memory for each worker, execution path and weight format."""
    names = ("worker_bytes", "path", "weight_format", "lacks")
    return {"context": footprint.limits.context} | {name: getattr(footprint, name) for name in names}


def _read_config_alone(config: ModelConfig) -> dict[str, Any]:
    """Return the weight format, runner and memory of a model that failed `aviary check`, as far as known.

    It reads only the checkpoint's config.json. The result has an "error" if it is incomplete.
    """
    from aviary.cluster.environment import overridden
    from aviary.cluster.runners import choose_runner, footprint_on_its_runner
    from aviary.engine.footprint import name_path
    from aviary.modeling.checkpoint import Checkpoint
    from aviary.weights.fetch import fetch_config

    found: dict[str, Any] = {}
    with overridden(config.engine_config.env_vars):
        try:
            checkpoint = Checkpoint(fetch_config(config.engine_config))
            found |= {"weight_format": checkpoint.weight_format}
            found |= {"path": name_path(checkpoint)[1]}
            choice = choose_runner(config, has_gpu=bool(config.scaling_config.num_gpus_per_worker))
            found |= {"runner": choice.runner, "runner_reason": choice.reason}
            footprint = footprint_on_its_runner(choice.apply(config), checkpoint.folder)
            missing = {"error": footprint.missing_extra} if footprint.missing_extra else {}
            return found | _describe_footprint(footprint) | missing
        except SetupError as error:
            return found | {"error": str(error)}


def _describe_chat(config: ModelConfig) -> dict[str, Any]:
    """Fetch a model's tokenizer, probe its chat template, and return its tool call and reasoning formats."""
    from aviary.cluster.environment import overridden
    from aviary.engine.inputs.processor import InputProcessor
    from aviary.weights.fetch import fetch

    with overridden(config.engine_config.env_vars):
        folder = fetch(config.engine_config, weights=False)
    layout, traits, origin = InputProcessor(config, folder).tokenizer.chat.findings
    return {
        "tool_format": origin,
        "tool_call": layout.tools.write([("NAME", {"KEY": "VALUE"})]).strip(),
        "reasoning": "...".join(map(str.strip, layout.reasoning)) if layout.reasons else None,
        "reasoning_switch": traits.switch,
    }


def _preflight(configs: Sequence[ModelConfig], address: str | None) -> "Preflight":
    """Check that the models fit the running service or cluster, or else this machine.

    Return their resolved versions and notes, or raise SetupError.
    """
    if (record := find_record(address)) and record.is_embedded:
        return _preflight_embedded(configs, record)
    from aviary.cluster.connection import join_cluster
    from aviary.cluster.environment import prepare_for_private_cluster

    joined, _ = join_cluster(address)
    if not joined:
        prepare_for_private_cluster()
    from aviary.cluster.nodes import connected_cluster, this_machine
    from aviary.cluster.preflight import check_models
    from aviary.deployers.ray.control import RayControl

    control = RayControl.find() if joined else None
    capacity = connected_cluster() if joined else this_machine()
    return check_models(configs, capacity, control.run(ListVersions()) if control else ())


def _preflight_embedded(configs: Sequence[ModelConfig], record: ServiceRecord) -> "Preflight":
    """Check that the models fit beside those that a running `--embedded` service already serves."""
    from aviary.cluster.environment import NO_CLOUD_METADATA, prepare_process, set_defaults

    prepare_process()
    set_defaults(NO_CLOUD_METADATA)
    from aviary.cluster.preflight import check_models
    from aviary.deployers.embedded.control import SocketControl
    from aviary.deployers.embedded.deployer import capacity_with, refuse_cluster_keys

    refuse_cluster_keys(configs)
    running = SocketControl(record).run(ListVersions())
    return check_models(configs, capacity_with(running), running)
