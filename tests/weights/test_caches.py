"""Caches never answer for files that were replaced, never fill the disk, and can all be cleared."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from aviary.cli.main import app
from aviary.files import replacing
from aviary.modeling import packed
from aviary.weights import packed_files
from aviary.weights.gguf.folder import gguf_folder
from tests.engine.test_kv_moves import PROMPTS, answer, files, tiered
from tests.engine.test_packed import load
from tests.support.adapters import make_adapter
from tests.support.checkpoints import make_tiny
from tests.support.engines import job, make_engine, model_file, run, tokenizer_of
from tests.support.ggufs import write_gguf
from tests.support.service import Service, eventually


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    (folder := tmp_path / "cache").mkdir()
    monkeypatch.setenv("AVIARY_CACHE", str(folder))
    monkeypatch.setenv("AVIARY_PACKED_GB", "1")
    monkeypatch.setattr(packed, "MIN_CACHED_BYTES", 0)
    return folder


def overwrite(path, content):
    """Change a file in place, and keep its size and its mtime."""
    before = path.stat()
    assert len(content) == before.st_size and content != path.read_bytes()
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def zero_the_middle(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(2 << 20))


def test_a_service_answers_from_the_present_weights_whatever_befalls_its_files(tmp_path):
    shape = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 2}  # Enough to be kept.
    folder, other = (make_tiny(tmp_path / str(seed), seed=seed, **shape) for seed in (0, 1))
    model = model_file(folder, "wren", deployment={"on_demand": True})

    def text():
        return service.api("wren").text("The heron", max_tokens=12, temperature=0)

    def packed_file():
        [path] = eventually(lambda: [*tmp_path.glob("cache/packed-v2/*-0_*.packed")])
        return path

    with Service(tmp_path).start(model, flags=["--embedded"]) as service:
        old, old_file = text(), packed_file()
        overwrite(folder / "model.safetensors", (other / "model.safetensors").read_bytes())
        assert "rolled over" in service.apply(model, flags=["--force"])
        new = text()
        assert old != new == answer_of(other)
        old_file.unlink()
        for is_awake in (False, True):  # Before the file is mapped, and while it is.
            path = packed_file()
            if not is_awake:
                zero_the_middle(path)
            os.kill(service.replicas("wren")[0]["workers"][0]["pid"], signal.SIGKILL)
            assert text() == new
            if is_awake:
                zero_the_middle(path)
                assert text() == new
        assert f"{path} is damaged" in service.output


def answer_of(folder):
    return run(
        make_engine(folder),
        job(tokenizer_of(folder).encode("The heron"), 12, temperature=0, ignore_eos=False),
    )[0].text


def test_kv_blocks_of_weights_that_changed_in_one_byte_are_not_used(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "own")
    assert [answer(tiered(folder, disk_gb=1)).cached_tokens for _ in range(2)] == [0, 288]
    content = bytearray((folder / "model.safetensors").read_bytes())
    content[len(content) // 3] ^= 1
    overwrite(folder / "model.safetensors", content)
    assert answer(tiered(folder, disk_gb=1)).cached_tokens == 0


def test_a_replaced_adapter_is_packed_anew(tiny, tmp_path):
    first, second = (make_adapter(tmp_path / str(seed), tiny, seed=seed) for seed in (0, 1))
    assert [load(tiny, adapters=[first])[0] for _ in range(2)] == [True, False]
    overwrite(first / "adapter_model.safetensors", (second / "adapter_model.safetensors").read_bytes())
    assert load(tiny, adapters=[first])[0]


def test_a_replaced_gguf_file_is_read_again(tiny, tmp_path):
    gguf_folder(path := write_gguf(tiny, tmp_path / "model.gguf"))
    overwrite(path, path.read_bytes().replace(b"assistant", b"ASSISTANT"))
    assert "ASSISTANT" in (gguf_folder(path) / "tokenizer_config.json").read_text()


@pytest.fixture
def small_disk(cache):
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", cache], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield cache
    subprocess.run(["umount", "--lazy", cache], check=True)


def test_caches_leave_a_tenth_of_a_small_disk_free(tiny, other_tiny, small_disk, monkeypatch):
    monkeypatch.setattr(packed, "MIN_CACHED_BYTES", 1 << 30)
    engine = tiered(tiny, disk_gb=100)
    for prompt in PROMPTS[:12]:
        answer(engine, prompt)
        assert shutil.disk_usage(small_disk).free >= (2 << 20) // 10
    assert answer(tiered(tiny, disk_gb=100), PROMPTS[11]).cached_tokens == 288
    (small_disk / "state").write_bytes(bytes(200_000))  # The tier gives way to others.
    answer(engine, PROMPTS[12])
    monkeypatch.setattr(packed, "MIN_CACHED_BYTES", 0)
    load(other_tiny)
    assert shutil.disk_usage(small_disk).free >= (2 << 20) // 10
    assert not packed_files.oldest_first() and not [*small_disk.rglob("*.partial")]


def leave_partial_file(folder):
    program = (
        "import os, pathlib, sys; from aviary.files import replacing\n"
        "with replacing(pathlib.Path(sys.argv[1], 'x')) as file:\n"
        "    file.write(bytes(99999)); os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", program, folder])
    assert [*folder.glob(".*.partial")]


def test_a_start_clears_what_killed_writers_left(tiny, other_tiny, cache):
    load(tiny)
    answer(tiered(tiny, disk_gb=1))
    for folder in (cache / "packed-v2", files()[0].parent):
        leave_partial_file(folder)
    load(other_tiny)
    answer(tiered(tiny, disk_gb=1))
    assert not [*cache.rglob("*.partial")]


def test_prune_frees_every_cache_but_not_what_is_being_written_or_needed_offline(tiny, cache, tmp_path):
    load(tiny)
    answer(tiered(tiny, disk_gb=1))
    gguf_folder(write_gguf(tiny, tmp_path / "model.gguf"))
    kept = ["s3-v1/bucket/new/config.json", "s3-v1/bucket/current", "services-v1/1.json"]
    for name in ("packed-v1/owl_0.packed", "jax-v2/program", "s3-v1/bucket/old/config.json", *kept):
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        (cache / name).write_text("new")
    leave_partial_file(cache / "s3-v1/bucket/new")

    def aviary(*words):
        return json.loads(CliRunner().invoke(app, ["cache", *words, "--json"]).stdout)

    assert {each["kind"] for each in aviary()["entries"]} >= {"gguf", "jax", "kv", "packed", "s3"}
    assert aviary("prune", "--unused-days", "1") == {"freed_bytes": 99999}
    with replacing(cache / "packed-v2/late.packed") as file:
        file.write(bytes(99999))
        assert aviary("prune")["freed_bytes"] > 1_000_000
    left = {str(path.relative_to(cache)) for path in cache.rglob("*") if not path.is_dir()}
    assert left == {*kept, "packed-v2/late.packed"}
