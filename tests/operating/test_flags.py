"""`aviary run` and `serve` with vLLM's habits, up to the moment that they would start the service."""

import json
import shlex
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from aviary.api.keys import Keyring
from aviary.cli.main import app
from aviary.config.service import ApiKey, Directory, ServiceConfig, digest_key
from aviary.errors import BadKey
from aviary.workers.launchers.forker import WARM_MODULES


@pytest.fixture
def aviary(monkeypatch, tmp_path):
    started = SimpleNamespace()

    def start(configs, kept, settings, **options):
        vars(started).update(options, config=configs[0], settings=settings)

    def invoke(line, status=0):
        result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == status, result.output
        started.output = result.output
        return started

    monkeypatch.setattr("aviary.cli.run.run_service", start)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setenv("AVIARY_CACHE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return invoke


VLLM_FILE = """
model: org/owl
port: 9001
max-model-len: 4096
served-model-name: [wren, lark]
tensor_parallel_size: 2
dtype: half
gpu-memory-utilization: 0.8
enforce-eager: true
"""


@pytest.mark.parametrize(
    "line",
    [
        "serve org/owl --port 9001 --max-model-len 4K --served-model-name wren lark -tp 2 --dtype half "
        "--gpu_memory_utilization=0.8 --enforce-eager --enable-auto-tool-choice --tool-call-parser hermes",
        "serve --config vllm.yaml",
        "run -m org/owl --port 9001 --context 4096 --name wren --alias lark --tensor-parallel 2 "
        "--dtype float16 --set scaling_config.gpu_memory_utilization=0.8",
    ],
)
def test_every_spelling_gives_the_same_model(aviary, tmp_path, line):
    (tmp_path / "vllm.yaml").write_text(VLLM_FILE)
    started = aviary(line)
    engine, scaling = started.config.engine_config, started.config.scaling_config
    assert (engine.model_id, engine.source, started.config.aliases) == ("wren", "org/owl", {"lark": 1})
    assert (engine.scheduler.policy.max_total_tokens, engine.model_init_kwargs.dtype) == (4096, "float16")
    assert (scaling.num_workers, scaling.gpu_memory_utilization, started.port) == (2, 0.8, 9001)


@pytest.mark.parametrize("flag", ["--config", "--model"])
def test_a_litellm_file_that_repeats_a_key_is_read_under_either_flag(aviary, tmp_path, flag):
    parameters = "{model: openai/owl, api_base: 'http://127.0.0.1:9/v1'}"
    (tmp_path / "litellm.yaml").write_text(
        f"model_list:\n- model_name: wren\n  model_name: owl\n  litellm_params: {parameters}\n"
    )
    assert aviary(f"run {flag} litellm.yaml").config.model_id == "owl"


def test_a_remote_models_null_bound_is_its_default(aviary, tmp_path):
    (tmp_path / "owl.yaml").write_text(
        "engine_config: {model_id: owl, remote: {url: 'http://127.0.0.1:9/v1'}}\n"
        "deployment_config: {max_ongoing_requests: null}\n"
    )
    assert aviary("run --model owl.yaml").config.deployment_config.max_ongoing_requests == 1024


def test_a_flag_wins_over_a_file(aviary, tmp_path):
    (tmp_path / "vllm.yaml").write_text(VLLM_FILE)
    line = "serve --config vllm.yaml --port 8000 --max-model-len 100 --no-enable-prefix-caching"
    started = aviary(f"{line} --api-key 007 --revision 0123456")
    engine = started.config.engine_config
    assert (started.port, engine.scheduler.policy.max_total_tokens) == (8000, 100)
    assert (engine.scheduler.prefix_caching, engine.model_init_kwargs.revision) == (False, "0123456")
    assert [key.digest for key in started.settings.keys] == [digest_key(b"007")]
    assert "--enforce-eager is dropped" in started.output


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run", "No model was serving here"),
        ("run org/owl --embeded", "Did you mean --embedded?"),
        ("run org/owl --cpu-offload-gb 4", "--cpu-offload-gb: this option of vLLM's is not supported"),
        ("run org/owl --max-model-len many", "--max-model-len"),
        ("run org/owl --set nothing", "a model file's key and a value"),
        ("run org/owl --set num_workers=2", "it belongs under scaling_config"),
        ("run org/owl org/wren --name lark", "needs a single model"),
        ("run model.yaml", "Aviary calls it engine_config.scheduler.policy.max_total_tokens"),
        ("run --config model.yaml", "Give it as --model"),
        ("keys add a --expires soon", "must be a day or a time"),
        ("keys add a --expires 2001-01-01", "in the past"),
        ("alias a b=lots", "a share must be a number"),
    ],
)
def test_a_mistake_names_its_fix(aviary, tmp_path, line, message):
    (tmp_path / "model.yaml").write_text("engine_config: {model_id: org/owl, max_model_len: 100}")
    assert message in aviary(line, status=1).output


def test_the_version_pull_and_the_cache(aviary, tiny, tmp_path):
    assert aviary("--version").output.startswith("aviary 0.")
    assert str(tiny) in aviary(f"pull {tiny}").output
    (tmp_path / "packed-v1").mkdir()
    (packed := tmp_path / "packed-v1/owl_0.packed").write_bytes(bytes(1000))
    entry = {"kind": "packed", "name": "owl", "bytes": 1000, "path": str(packed)}
    assert entry in json.loads(aviary("cache --json").output)["entries"]
    assert json.loads(aviary("cache prune --unused-days 1 --json").output) == {"freed_bytes": 0}
    assert json.loads(aviary("cache prune --json").output) == {"freed_bytes": 1000} and not packed.exists()


def test_a_key_expires():
    def key_until(minutes):
        when = (datetime.now(UTC) + timedelta(minutes=minutes)).isoformat()
        return Keyring(ServiceConfig()).authenticate(
            Directory((ApiKey(digest=digest_key(b"k"), expires=when),), True), "Bearer k"
        )

    assert key_until(1)
    with pytest.raises(BadKey, match="expired"):
        key_until(-1)


def test_a_forker_holds_no_thread_of_pythons_and_has_read_no_credential():
    code = (
        f"import sys, threading, aviary.workers.launchers.forker; [*map(__import__, {WARM_MODULES})];"
        "print(threading.active_count(), {'huggingface_hub', 'boto3', 'ray'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1 set()\n"
