"""Chooses what runs each model, where its file says `runner: auto`, and says why."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from aviary.config.schema import ModelConfig
from aviary.engine.footprint import Footprint, estimate_footprint, name_path
from aviary.engine.tasks import task_of
from aviary.engine.vllm.installation import (
    INSTALL_COMMAND,
    TESTED_RANGE,
    Installation,
    VllmMissing,
    find_vllm,
)
from aviary.engine.vllm.sizing import estimate_on_vllm
from aviary.engine.vllm.support import native_only
from aviary.errors import SetupError
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.formats.table import ScaledCodes
from aviary.modeling.shapes import LatentSpec
from aviary.weights.fetch import Commits, fetch, fetch_adapters, fetch_config


class RunnerChoice(NamedTuple):
    runner: Literal["torch", "jax", "vllm"]
    reason: str
    notes: tuple[str, ...] = ()

    def apply(self, config: ModelConfig) -> ModelConfig:
        """Return the config with this runner. Raise SetupError if it has `vllm_args` and this is not vLLM."""
        if config.engine_config.vllm_args and self.runner != "vllm":
            raise SetupError(
                f"engine_config.vllm_args needs vLLM, which is not chosen because {self.reason}. "
                "Set `runner: vllm`, or remove vllm_args."
            )
        engine = config.engine_config.model_copy(update={"runner": self.runner})
        return config.model_copy(update={"engine_config": engine})


def choose_runner(config: ModelConfig, *, has_gpu: bool, is_only_machine: bool = True) -> RunnerChoice:
    """Choose whether torch, JAX or vLLM runs a model, and return that with the reason and any warnings.

    With `runner: auto`, it is vLLM if there is a GPU and a tested vLLM supports the model, and otherwise
    torch. `runner: vllm` raises if vLLM is missing and this `is_only_machine`. Call this with the model's
    `env_vars` in the environment.
    """
    choice = _choose(config, has_gpu, is_only_machine)
    if has_gpu and choice.runner == "torch":
        with suppress(SetupError):  # Sizing the model will report it.
            return choice._replace(notes=_point_to_vllm(config))
    return choice


def _choose(config: ModelConfig, has_gpu: bool, is_only_machine: bool) -> RunnerChoice:
    """Return the config's runner. For `auto`, pick vLLM on a GPU if it is usable, or else torch."""
    if (runner := config.engine_config.runner) == "vllm":
        return RunnerChoice(runner, "the file says so", _check_installation(has_gpu, is_only_machine))
    if runner != "auto":
        return RunnerChoice(runner, "the file says so")
    if not has_gpu:
        return RunnerChoice("torch", "it runs on CPUs")
    try:
        vllm = _workers_vllm()
    except VllmMissing:
        if os.environ.get("AVIARY_VLLM"):  # A mistyped path must not change the runner in silence.
            raise
        return RunnerChoice("torch", f"vLLM is not installed (`{INSTALL_COMMAND}` installs it)")
    if not vllm.is_tested:
        return RunnerChoice("torch", f"vLLM {vllm.version} is outside the tested range, {TESTED_RANGE}")
    engine = config.engine_config
    checkpoint = Checkpoint(fetch(engine, weights=False))
    if lacking := native_only(config, checkpoint, fetch_adapters(engine, weights=False)):
        return RunnerChoice("torch", f"vLLM lacks {lacking[0]}")
    return RunnerChoice(
        "vllm", f"it has a GPU, and vLLM {vllm.version} is installed", _notes_on(vllm, has_gpu)
    )


def footprint_on_its_runner(
    config: ModelConfig, folder: Path | None = None, commits: Commits | None = None
) -> Footprint:
    """Estimate a model's memory and limits without loading it, as vLLM or the native engine would run it.

    `folder` has the checkpoint's config files. Without it they are fetched, at the Hub `commits` if given.
    """
    is_vllm = config.engine_config.runner == "vllm"
    return estimate_footprint(config, folder, commits, estimate=estimate_on_vllm if is_vllm else None)


def _point_to_vllm(config: ModelConfig) -> tuple[str, ...]:
    """Return a note that recommends vLLM, if Aviary's GPU kernels are slow or untimed on this model.

    Return () if they are not, or if vLLM cannot run the model.
    """
    engine = config.engine_config
    checkpoint = Checkpoint(fetch_config(engine))
    if task_of(config, checkpoint) != "generate":
        return ()
    spec, _ = name_path(checkpoint)
    mixers = [layer.mixer for layer in spec.layers] if spec else []
    gaps = {
        "run this family through transformers": not spec,
        "read a recurrent layer's prompt a token at a time": spec and spec.is_recurrent,
        "select one sequence's keys on one core": any(
            isinstance(mixer, LatentSpec) and mixer.indexer for mixer in mixers
        ),
        "have not been timed on latent attention": any(isinstance(mixer, LatentSpec) for mixer in mixers),
        f"have not been timed on {checkpoint.weight_format} weights": spec
        and isinstance(spec.weight_format, ScaledCodes),
    }
    found = [gap for gap, applies in gaps.items() if applies]
    if not found or native_only(config, checkpoint, fetch_adapters(engine, weights=False)):
        return ()
    return (f"on a GPU, Aviary's own kernels {', and '.join(found)}. `runner: vllm` is likely to be faster",)


def _workers_vllm() -> Installation:
    """Return the vLLM installation that workers will use, or raise VllmMissing.

    A cluster's head may have no vLLM, and no GPU node to ask. Then AVIARY_VLLM_VERSION says what those have.
    """
    declared = os.environ.get("AVIARY_VLLM_VERSION")
    return Installation("vllm", declared) if declared else find_vllm()


def _check_installation(has_gpu: bool, is_only_machine: bool) -> tuple[str, ...]:
    """Return notes on the workers' vLLM. Raise if it is missing and no other node may have it."""
    try:
        return _notes_on(_workers_vllm(), has_gpu)
    except VllmMissing:
        if is_only_machine:
            raise
        return ("this machine has no vLLM, so its workers' nodes must have one",)


def _notes_on(vllm: Installation, has_gpu: bool) -> tuple[str, ...]:
    """Return warnings about a vLLM installation: an untested version, or a CPU build on a GPU."""
    notes = {
        f"it runs on vLLM {vllm.version}, and only {TESTED_RANGE} is tested": not vllm.is_tested,
        f"vLLM {vllm.version} is a build for CPUs, and will not use the GPU": has_gpu
        and "+cpu" in vllm.version,
    }
    return tuple(note for note, applies in notes.items() if applies)
