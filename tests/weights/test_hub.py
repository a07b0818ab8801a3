import os
import shutil
import subprocess
import sys

import pytest
import torch
from huggingface_hub import constants, scan_cache_dir
from safetensors.torch import load_file

from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.engine.footprint import estimate_footprint
from aviary.errors import SetupError
from aviary.weights.hub import fetch_from_hub
from aviary.workers.client import EngineClient
from aviary.workers.launchers.thread import ThreadLauncher
from tests.support.adapters import make_adapter
from tests.support.engines import model_file
from tests.support.ggufs import write_gguf
from tests.support.hub import COMMIT, OLD_COMMIT, running_hub, use_hub
from tests.support.local import shared_loop
from tests.support.service import Service


@pytest.fixture(scope="module")
def hub(tiny, tmp_path_factory):
    repo = shutil.copytree(tiny, tmp_path_factory.mktemp("hub") / "repo")
    for name, source in {
        "adapter_config.json": "config.json",
        "adapter_model.safetensors": "model.safetensors",
    }.items():
        shutil.copy(tiny / source, repo / name)
    write_gguf(tiny, repo / "tiny-BF16.gguf")
    (repo / "chat_template.json").write_text("{}")
    (repo / "tekken.json").write_text("{}")
    with running_hub(repo) as server:
        yield server


@pytest.fixture
def service(tmp_path, hub):
    hub.reset()
    env = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_OFFLINE": "0",
    }
    with Service(
        tmp_path, env | {"HF_HUB_CACHE": str(tmp_path / "hf/hub"), "HF_TOKEN": "hf_wrong"}
    ) as service:
        yield service


def at_revision(revision):
    return {"engine_config": {"model_id": "acme/gated", "model_init_kwargs": {"revision": revision}}}


@pytest.mark.parametrize(
    ("model", "words"), [("acme/dodo", "Check the spelling"), ("acme/gated", "set HF_TOKEN")]
)
def test_an_unknown_or_gated_model_is_one_message(service, model, words):
    [line] = service.command("run", "--model", model, "--port", str(service.port), status=1).splitlines()
    assert line.startswith(f"Error: {model} is ")
    assert words in line


def test_an_adapter_comes_from_the_hub_without_the_repositorys_other_files(service):
    program = (
        "from aviary.config.schema import EngineConfig; from aviary.weights.fetch import fetch_adapters;"
        "adapters = [{'model_id': 'acme/gated', 'revision': 'old'}];"
        "[folder] = fetch_adapters(EngineConfig(model_id='base', lora_adapters=adapters), weights=True);"
        "print(folder.name, *sorted(path.name for path in folder.iterdir()))"
    )
    listing = subprocess.check_output(
        [sys.executable, "-c", program], env=service.env | {"HF_TOKEN": "hf_right"}, text=True
    )
    assert listing.split() == [
        OLD_COMMIT,
        "adapter_config.json",
        "adapter_model.safetensors",
        "chat_template.jinja",
        "tokenizer_config.json",
    ]


@pytest.mark.slow
def test_check_downloads_no_weights_and_the_token_and_revision_reach_the_workers(service, hub):
    service.env["HF_TOKEN"] = "hf_right"
    assert "no revision 'none'" in service.command(
        "check", *service.model_arguments(at_revision("none")), status=1
    )
    assert "fits" in service.command("check", *service.model_arguments(at_revision("old")))
    assert not any("safetensors" in path for path in hub.paths)

    del service.env["HF_TOKEN"]
    service.start(
        {
            "engine_config": {"model_id": "cold", "hf_model_id": "/none"},
            "deployment_config": {"autoscaling_config": {"min_replicas": 0}},
        }
    )
    service.env["HF_TOKEN"] = "hf_right"  # The cluster began without it.
    options = {"ray_actor_options": {"runtime_env": {"env_vars": {"HF_TOKEN": "hf_right"}}}}
    service.apply(at_revision("old") | {"deployment_config": options})
    assert service.api("acme/gated").complete("owl", max_tokens=1)["usage"]["completion_tokens"] == 1
    assert f"/acme/gated/resolve/{OLD_COMMIT}/model.safetensors" in hub.paths
    assert "hf_right" not in service.logs()


@pytest.mark.parametrize("with_ref", [True, False])
def test_a_cache_that_another_tool_filled_needs_no_hub(service, hub, tiny, tmp_path, with_ref):
    cache = tmp_path / "hf/hub/models--acme--wren"
    shutil.copytree(tiny, cache / "snapshots" / COMMIT)
    service.env["HF_ENDPOINT"] = f"http://127.0.0.1:{service.port}"  # Nothing listens there.
    if with_ref:
        (cache / "refs").mkdir()
        (cache / "refs/main").write_text(COMMIT)
    assert "fits" in service.command("check", "--model", "acme/wren")
    with (cache / "snapshots" / COMMIT / "model.safetensors").open("r+b") as file:
        file.truncate(50_000)
    assert "the download failed" in service.command("check", "--model", "acme/wren", status=1)


@pytest.fixture
def fetch(hub, tmp_path, monkeypatch):
    hub.reset()
    use_hub(hub, tmp_path / "hub", monkeypatch)

    def fetch(revision=None, *, weights=True, progress=lambda *_: None):
        return fetch_from_hub("acme/gated", revision, weights=weights, progress=progress)

    return fetch


@pytest.fixture
def foreign_snapshot(tiny, tmp_path):
    """It lacks the generation config, and has its weights in a form that the Hub's repository does not."""
    cache = tmp_path / "hub/models--acme--gated"
    folder = shutil.copytree(tiny, cache / "snapshots" / OLD_COMMIT, ignore=shutil.ignore_patterns("gener*"))
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(OLD_COMMIT)
    return folder


def test_what_another_tool_left_out_is_fetched_once_and_its_weights_stay(fetch, hub, foreign_snapshot):
    hub.also_listed = ["model.safetensors.index.json"]
    assert fetch() == foreign_snapshot
    assert {path.rpartition("/")[2] for path in hub.paths} == {
        "main",
        OLD_COMMIT,
        "generation_config.json",
        "tekken.json",
        "chat_template.json",
    }
    assert (foreign_snapshot / "generation_config.json").is_file()
    hub.paths.clear()
    assert fetch() == foreign_snapshot
    assert hub.paths == []


def test_a_hub_that_cannot_complete_a_snapshot_is_not_asked_again_at_once(fetch, hub, foreign_snapshot):
    hub.trouble = 503, b""
    assert fetch() == fetch() == foreign_snapshot
    assert len(hub.paths) == 1


def test_another_revision_never_stands_in_for_main(fetch, hub):
    fetch("old")
    hub.trouble = 503, b""
    with pytest.raises(SetupError, match="the download failed"):
        fetch()


@pytest.mark.parametrize("trouble", [(429, b""), (503, b""), (200, b"<html>A proxy's page</html>")])
def test_a_node_without_the_weights_needs_the_hub_only_for_those(fetch, hub, trouble):
    folder = fetch(weights=False)
    hub.trouble = trouble
    assert fetch(weights=False) == folder
    with pytest.raises(SetupError, match="the download failed"):
        fetch()


def test_a_download_counts_its_bytes_and_clears_what_killed_ones_left(fetch, tiny):
    blobs, seen = fetch(weights=False).parents[1] / "blobs", []
    for name, age in (("old.incomplete", 0), ("under-way.incomplete", None)):
        (blobs / name).touch()
        os.utime(blobs / name, None if age is None else (age, age))
    fetch(progress=lambda *counts: seen.append(counts))
    assert [path.name for path in blobs.glob("*.incomplete")] == ["under-way.incomplete"]
    assert scan_cache_dir(constants.HF_HUB_CACHE).warnings == []  # Our list of files is in nobody's way.
    assert seen[-1] == ((tiny / "model.safetensors").stat().st_size,) * 2


def test_a_busy_hub_is_asked_again_and_mistral_s_files_are_fetched(service, hub):
    service.env["HF_TOKEN"], hub.busy_for = "hf_right", 2
    assert "fits" in service.command("check", "--model", "acme/gated")
    assert {"tekken.json", "chat_template.json"} <= {path.rpartition("/")[2] for path in hub.paths}


def test_a_gguf_file_is_named_by_its_quantization_and_then_needs_no_hub(service, hub):
    service.env["HF_TOKEN"] = "hf_right"
    assert "It has: tiny-BF16.gguf" in service.command("check", "--model", "acme/gated:F16", status=1)
    assert "Weights: gguf" in service.command("check", "--model", "acme/gated:bf16")
    assert {path.rpartition("/")[2] for path in hub.paths if "resolve" in path} == {"tiny-BF16.gguf"}
    hub.trouble = (500, b"")
    service.start("acme/gated:bf16", flags=["--embedded"])
    assert service.api("acme/gated:bf16").complete("owl", max_tokens=1)["usage"]["completion_tokens"] == 1


def test_a_version_holds_its_commits_on_a_node_that_fetches_after_the_branch_has_moved(
    tiny, other_tiny, tmp_path, monkeypatch
):
    repos = [shutil.copytree(each, tmp_path / name) for each, name in ((tiny, "new"), (other_tiny, "old"))]
    for seed, repo in enumerate(repos):
        make_adapter(repo, tiny, seed=seed)
    file = model_file(
        "acme/gated",
        lora_adapters=[{"model_id": "acme/gated-adapter"}],
        speculation={"method": "draft", "model_id": "acme/gated-draft"},
    )
    with running_hub(*repos) as hub:
        hub.main = OLD_COMMIT
        use_hub(hub, tmp_path / "head", monkeypatch)
        config = ModelConfig.model_validate(file)
        version = ModelVersion(config=config, footprint=estimate_footprint(config))
        hub.main = COMMIT
        use_hub(hub, tmp_path / "node", monkeypatch)

        async def start_replica():
            client = EngineClient(version, ThreadLauncher, owns_process=False)
            await client.wait_ready()
            await client.close()

        shared_loop().call(start_replica())
        snapshots = sorted((tmp_path / "node").glob("*/snapshots/*"))
        assert [each.name for each in snapshots] == [OLD_COMMIT] * 3
        assert all(any(each.glob("*.safetensors")) for each in snapshots)
        assert estimate_footprint(config, commits=version.footprint.commits).revision == OLD_COMMIT
        assert estimate_footprint(config).revision == COMMIT


@pytest.mark.slow
def test_a_restart_and_a_rollback_go_back_to_the_commits_that_were_applied(service, hub, tmp_path):
    def revision_on_a_new_node():
        shutil.rmtree(tmp_path / "hf", ignore_errors=True)
        return service.model("acme/gated")["revision"]

    service.env["HF_TOKEN"], hub.main = "hf_right", OLD_COMMIT
    file = {"engine_config": {"model_id": "acme/gated"}, "deployment_config": {"on_demand": True}}
    with service.start(file, flags=["--embedded"]):
        assert revision_on_a_new_node() == OLD_COMMIT
        hub.main = COMMIT
        service.apply(file, flags=["--force"])
        assert revision_on_a_new_node() == COMMIT
        service.command("rollback", "acme/gated")
        assert revision_on_a_new_node() == OLD_COMMIT
    with service.start(flags=["--embedded"]):
        assert revision_on_a_new_node() == OLD_COMMIT


def test_a_name_that_no_repository_can_have_is_one_message():
    with pytest.raises(SetupError, match="neither a folder nor a model on the Hub"):
        fetch_from_hub("鳥", None, weights=False, progress=print)
