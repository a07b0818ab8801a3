"""Which runner a model gets, and how a start fails. A script stands in for `vllm`, and one for nvidia-smi."""

import json

import pytest
from pydantic import ValidationError

from aviary.cluster.capacity import Capacity
from aviary.cluster.preflight import check_models
from aviary.cluster.runners import choose_runner
from aviary.config.schema import ModelConfig
from aviary.errors import SetupError
from tests.support.checkpoints import RERANKER, download
from tests.support.engines import model_file
from tests.support.paths import DATA, ROOT
from tests.support.service import Service, eventually, is_running

MACHINE = {"CPU": 4, "memory": 1e11}
WITH_GPU, WITHOUT = Capacity([MACHINE | {"GPU": 1}], []), Capacity([MACHINE], [])


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a `vllm` of some version on PATH."""

    def write(version, serve=""):
        return script(tmp_path / "bin/vllm", f'[ "$1" = --version ] && echo {version} && exit\n{serve}')

    monkeypatch.setenv("PATH", f"{tmp_path}/bin:/usr/bin:/bin")
    return write


def checked(file, capacity=WITH_GPU):
    preflight = check_models([ModelConfig(**file)], capacity)
    return preflight.versions[0].config, preflight.runner_reasons["tiny"], preflight.notes


@pytest.mark.parametrize(
    ("version", "capacity", "settings", "runner", "reason"),
    [
        ("0.32.1", WITH_GPU, {}, "vllm", "it has a GPU, and vLLM 0.32.1 is installed"),
        ("0.32.1", WITHOUT, {"scaling": {}}, "torch", "it runs on CPUs"),
        ("0.32.1", WITH_GPU, {"scaling": {"num_gpus_per_worker": 0}}, "torch", "it runs on CPUs"),
        (None, WITH_GPU, {}, "torch", "vLLM is not installed"),
        ("0.320.0", WITH_GPU, {}, "torch", "vLLM 0.320.0 is outside the tested range"),
        ("0.32.1", WITH_GPU, {"runner": "torch"}, "torch", "the file says so"),
        (
            "0.32.1",
            WITH_GPU,
            {"init": {"quantize": "int4"}},
            "torch",
            "vLLM lacks model_init_kwargs.quantize: int4",
        ),
        ("0.32.1", WITH_GPU, {"init": {"quantize": "fp8"}}, "vllm", "it has a GPU"),
        (
            "0.32.1",
            WITH_GPU,
            {"scheduler": {"cache_tiers": {"host_gb": 1}}},
            "torch",
            "vLLM lacks scheduler.cache_tiers",
        ),
        (
            "0.32.1",
            WITH_GPU,
            {"generation": {"generate_kwargs": {"watermark": True}}},
            "torch",
            "vLLM lacks generate_kwargs.watermark",
        ),
    ],
)
def test_auto(tiny, install, version, capacity, settings, runner, reason):
    if version:
        install(version)
    config, why, _ = checked(model_file(tiny, **{"scaling": {"num_gpus_per_worker": 1}} | settings), capacity)
    assert config.engine_config.runner == runner and why.startswith(reason)


def test_a_gpu_is_taken_for_vllm_though_our_own_torch_cannot_use_it(tiny, install, monkeypatch):
    monkeypatch.setattr("aviary.cluster.preflight.torch_has_cuda", lambda: False)
    assert checked(model_file(tiny))[2] == ["tiny runs on CPUs, because this build of torch has no CUDA."]
    install("0.32.0")
    config, _, notes = checked(model_file(tiny))
    assert (config.engine_config.runner, config.scaling_config.num_gpus_per_worker, notes) == ("vllm", 1, [])


def test_a_head_without_vllm_is_told_what_its_gpu_nodes_have(tiny, install, monkeypatch):
    cluster = Capacity([MACHINE], [MACHINE | {"GPU": 1}])
    assert "nodes must have one" in checked(model_file(tiny, runner="vllm"), cluster)[2][0]
    monkeypatch.setenv("AVIARY_VLLM_VERSION", "0.32.0")
    assert (
        checked(model_file(tiny, scaling={"num_gpus_per_worker": 1}), cluster)[0].engine_config.runner
        == "vllm"
    )


def test_another_version_runs_if_asked_for_and_is_named(tiny, install):
    install("0.41.0")
    config, _, notes = checked(model_file(tiny, runner="vllm"))
    assert config.engine_config.runner == "vllm" and "vLLM 0.41.0, and only 0.32.x is tested" in notes[0]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (
            {"runner": "vllm", "init": {"quantize": "int8"}},
            "Only Aviary's own engine has model_init_kwargs.quantize: int8",
        ),
        (
            {"runner": "vllm", "scaling": {"prefill": {}}},
            "Only Aviary's own engine has scaling_config.prefill",
        ),
        ({"vllm_args": ["--enforce-eager"], "scaling": {"num_gpus_per_worker": 0}}, "vllm_args needs vLLM"),
        (
            {"runtime_env": {"env_vars": {"AVIARY_VLLM": "/absent"}}, "scaling": {"num_gpus_per_worker": 1}},
            "'/absent', which is not a program",
        ),
        ({"runner": "vllm", "runtime_env": {"env_vars": {"PATH": ""}}}, "uv tool install vllm==0.32"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tiny, install, settings, words):
    install("0.32.0")
    with pytest.raises(SetupError, match=words):
        checked(model_file(tiny, **settings))


@pytest.mark.parametrize(
    ("checkpoint", "gap"),
    [
        ("Qwen--Qwen3.5-27B", "a recurrent layer's prompt"),
        ("deepseek-ai--DeepSeek-V3.2", "keys on one core"),
        ("openai--gpt-oss-20b", "timed on mxfp4 weights"),
        ("meta-llama--Meta-Llama-3.1-8B", None),
    ],
)
def test_a_model_that_our_gpu_kernels_serve_badly_is_pointed_to_vllm(checkpoint, gap):
    if not (folder := DATA / "checkpoint-configs" / checkpoint).is_dir():
        pytest.skip("needs the published configs")
    config = ModelConfig(**model_file(folder, runner="torch"))
    notes = choose_runner(config, has_gpu=True).notes
    assert [gap in note and "`runner: vllm`" in note for note in notes] == [True] * bool(gap)
    assert not choose_runner(config, has_gpu=False).notes


def test_a_reranker_stays_on_the_native_engine(install):
    install("0.32.0")
    assert (
        checked(model_file(download(RERANKER), scaling={"num_gpus_per_worker": 1}))[1]
        == "vLLM lacks reranking"
    )


@pytest.mark.parametrize(
    ("given", "read"),
    [
        ("--block-size 32 -cc '{\"mode\": 0}'", ["--block-size", "32", "-cc", '{"mode": 0}']),
        (["--block-size", 32, "--swap-space=4"], ["--block-size", "32", "--swap-space=4"]),
        (
            ["--block-size 32", '--hf-overrides {"a": "b c"}'],
            ["--block-size", "32", "--hf-overrides", '{"a": "b c"}'],
        ),
        (["--port=1"], "--port cannot be passed to vLLM"),
        (["--tensor_parallel_size", 2], "set scaling_config.num_workers"),
        (["--structured-outputs-config.backend", "xgrammar"], "llguidance"),
        (["enforce-eager"], "must begin with a flag"),
        ({"enforce-eager": True}, "expected a list of flags"),
    ],
)
def test_flags_are_read_as_people_write_them(given, read):
    file = {"engine_config": {"model_id": "owl", "vllm_args": given}}
    if isinstance(read, str):
        with pytest.raises(ValidationError, match=read):
            ModelConfig(**file)
    else:
        assert list(ModelConfig(**file).engine_config.vllm_args) == read
        assert "vllm_args" not in ModelConfig(**file).public()["engine_config"]  # One may hold a token.


FAILING = """
env > "$0.env"; sleep 600 & echo $! > "$0.child"
cat <<'END'
(APIServer pid=1) WARNING 01-02 08:00:00 [cpu.py:1] ImportError: an optional kernel is missing
(EngineCore pid=2) ERROR 01-02 08:00:01 [dump_input.py:7] words from a request
(EngineCore pid=2) ERROR 01-02 08:00:01 [core.py:9] ValueError: Free memory on device is less than desired.
(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above.
END
exit 1"""


def test_check_says_which_and_why_and_a_failed_start_shows_vllms_own_reason(tmp_path, tiny, install):
    vllm = install("0.32.0", FAILING)
    script(tmp_path / "bin/nvidia-smi", "echo GPU-1")
    variables = {
        "VLLM_API_KEY": "sk-made-up",
        "OWL": "hoot",
        "PYTHONPATH": str(ROOT),
        "AVIARY_API_KEY": "sk-owl",
    }
    with Service(tmp_path, variables) as service:
        model = service.model_arguments(model_file(tiny, scaling={"num_gpus_per_worker": 1}))
        found = json.loads(service.command("check", *model, "--json", status=1).partition("\nError")[0])[
            "models"
        ]["tiny"]
        assert (found["runner"], found["path"]) == ("vllm", "vLLM") and "it has a GPU" in found[
            "runner_reason"
        ]
        on_cpu = service.model_arguments(model_file(tiny))
        assert "Runner: torch, because it runs on CPUs" in service.command("check", *on_cpu)
        printed = service.command("run", *model, "--embedded", "--port", str(service.port), status=1)
    assert "could not start: vLLM failed: ValueError: Free memory on device is less than desired." in printed
    assert "words from a request" not in printed
    seen = dict(line.partition("=")[::2] for line in vllm.with_suffix(".env").read_text().splitlines())
    wanted = {
        "OWL": "hoot",
        "PYTHONPATH": str(ROOT),
        "CUDA_VISIBLE_DEVICES": "GPU-1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_API_KEY": "",
    }
    assert seen.items() >= wanted.items() and "sk-owl" not in seen.values()
    eventually(lambda: not is_running(int(vllm.with_suffix(".child").read_text())), 20)
