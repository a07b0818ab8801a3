"""Programs and stored files of every release keep working. Each folder here was made by `record.py`."""

import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import typer.main
import yaml
from playwright.sync_api import expect

from aviary.cli.main import app
from aviary.cluster.capacity import Capacity
from aviary.cluster.preflight import check_models
from aviary.cluster.records import find_record
from aviary.config.schema import ModelConfig
from aviary.deployers.ray.coordinator.saved import dump_models, load_models
from aviary.engine.vllm.installation import TESTED_VERSION
from aviary.service.models.kept import DEFAULT_NAME, find_kept_models
from aviary.storage.stores import open_store
from aviary.weights.hub import fetch_from_hub
from aviary.weights.s3 import fetch_from_s3
from tests.compatibility import record, surface
from tests.support import batches
from tests.support.browser import Explorer, chromium
from tests.support.checkpoints import SMOL
from tests.support.engines import model_file
from tests.support.local import ThreadBackend, serving
from tests.support.service import AVIARY, Service, free_port

RELEASES = [path.parent for path in Path(__file__).parent.glob("*/surface.txt")]


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "release")


@pytest.fixture(scope="module")
def backend(tiny):
    return ThreadBackend(model_file(tiny, "wren"), model_file(tiny, "lark"))


# Programs that pass these flags still work.
NOW_OPTIONAL = {f"command aviary {name} requires (--model)" for name in ("run", "check")}


# The manual never showed these.
UNDOCUMENTED = re.compile(r"status .*\.(right_)?guesses")


def released(release, kind=""):
    facts = (release / "surface.txt").read_text().splitlines()
    return {
        fact for fact in facts if fact.startswith(kind) and not UNDOCUMENTED.fullmatch(fact)
    } - NOW_OPTIONAL


@pytest.mark.parametrize(
    "flags", [["--embedded"], pytest.param([], marks=pytest.mark.slow)], ids=["embedded", "ray"]
)
def test_the_whole_surface_is_still_there(release, tiny, tmp_path, flags):
    with Service(tmp_path).start(model_file(tiny), flags=flags) as service:
        now = surface.facts(service.api().http, service.report("status"))
    # An embedded service logs to its own output, and has no folder for that.
    assert released(release) - now == ({"status .logs"} if flags else set())


def test_a_flag_that_is_removed_is_noticed(release):
    command = typer.main.get_command(app)
    run = command.commands["run"]
    run.params = [each for each in run.params if each.name != "drain_s"]
    missing = released(release, "command") - set(surface.command_facts(command))
    assert missing == {"command aviary run --drain-s=20"}


def test_files_batches_and_votes_open_and_an_unfinished_batch_goes_on(release, backend, monkeypatch):
    real_time, state = time.time, release / "state"
    shift = int((release / "time").read_text()) + 600 - real_time()  # Before anything has expired.
    monkeypatch.setattr(time, "time", lambda: real_time() + shift)
    [parts] = state.glob("batches-v1/work/*/parts")
    saved = batches.saved_records(parts)
    with serving(backend, state=str(state)) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
        unfinished, finished = client.batches.list().data
        assert len(batches.download(client, finished.output_file_id)) == 2
        assert batches.download(client, unfinished.input_file_id) == record.ROWS
        results = batches.download(client, batches.wait_for(client, unfinished).output_file_id)
        assert 0 < len(saved) < len(results) == len(record.ROWS) and all(each in results for each in saved)
        board = httpx.get(f"{url}/explorer/api/leaderboard").json()["models"]
    assert [(row["model"], row["wins"], row["ties"]) for row in board] == [("wren", 2, 1), ("lark", 0, 1)]


@pytest.mark.slow
def test_a_batch_job_resumes(release, tmp_path):
    job = release / "job"
    saved = batches.saved_records(job / ".out.jsonl.resume/parts")
    command = [
        AVIARY,
        "batch",
        "--model",
        "model.yaml",
        "--input",
        "in.jsonl",
        "--output",
        "out.jsonl",
        "--json",
    ]
    summary = subprocess.check_output(command, cwd=job, env=os.environ | {"AVIARY_CACHE": str(tmp_path)})
    assert 0 < json.loads(summary)["resumed_rows"] == len(saved) < len(record.ROWS)
    results = batches.parse((job / "out.jsonl").read_text())
    assert len(results) == len(record.ROWS) and all(each in results for each in saved)


def test_a_copy_of_a_bucket_serves_without_the_bucket(release):
    folder = fetch_from_s3(record.mirror(), release, weights=True, progress=lambda *_: None)
    assert (folder / "model.safetensors").is_file() and folder.is_relative_to(release / "s3-v1")


def test_a_listing_vouches_for_a_snapshot_without_the_hub(release, smol, tmp_path, monkeypatch):
    [listing] = (release / ".aviary-v1").iterdir()
    repository = tmp_path / f"models--{SMOL.replace('/', '--')}"
    shutil.copytree(listing.parent, repository / ".aviary-v1")
    snapshot = repository / "snapshots" / listing.stem
    shutil.copytree(smol, snapshot, ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    assert fetch_from_hub(SMOL, listing.stem, weights=False, progress=lambda *_: None) == snapshot


def test_a_running_service_is_found_by_its_record(release, tmp_path, monkeypatch):
    given = json.loads((release / "service.json").read_text())
    alive = given | {"pid": os.getpid(), "started": psutil.Process().create_time()}
    (tmp_path / "services-v1").mkdir()
    (tmp_path / "services-v1/1.json").write_text(json.dumps(alive))
    monkeypatch.setenv("AVIARY_CACHE", str(tmp_path))
    found = find_record(given["url"])
    assert (found.address, found.is_embedded) == (given["address"], False)


def test_a_coordinator_takes_over_its_forerunners_models(release):
    models, apps, declared = saved = load_models((release / "saved-models").read_bytes())
    version, app, _ = models["wren"]
    file = yaml.safe_load((release / "job/model.yaml").read_text())
    file["engine_config"]["runner"] = "torch"  # It stays on its runner.
    wanted = ModelConfig.model_validate(file).on_gpus(0)
    assert (version.config, version.footprint.limits.context, apps[app]) == (wanted, 8192, version)
    assert [owner.app for owner in declared] == ["aviary-router"]
    assert load_models(dump_models(saved)) == saved


def test_kept_models_stay_on_their_runner_though_a_gpu_and_vllm_are_there(tmp_path, monkeypatch, smol):
    state = shutil.copytree(Path(__file__).with_name("26fe185") / "state", tmp_path / "state")
    monkeypatch.setenv("AVIARY_VLLM_VERSION", TESTED_VERSION)
    kept = find_kept_models(open_store(str(state)), DEFAULT_NAME)
    fresh = ModelConfig(**model_file(smol, "fresh"))
    configs = [each.on_gpus(1) for each in (*kept.serving.values(), fresh)]
    versions = check_models(configs, Capacity([{"GPU": 3, "memory": 1e11}], [])).versions
    assert [version.config.engine_config.runner for version in versions] == ["torch", "torch", "vllm"]


def test_the_browser_keeps_its_settings(release, backend):
    stored = (release / "browser.json").read_text()
    with serving(backend) as url, chromium() as browser, Explorer(browser, url) as explorer:
        explorer.page.add_init_script(f"Object.assign(localStorage, {stored})")
        explorer.open("chat")
        expect(explorer.page.get_by_role("combobox")).to_have_value("wren")
        expect(explorer.page.get_by_label("Max tokens")).to_have_value("77")
        expect(explorer.page.locator("html")).to_have_attribute("data-theme", "dark")
