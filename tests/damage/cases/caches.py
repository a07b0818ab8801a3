"""The caches: packed weights, KV blocks, GGUF folders, JAX's programs, and copies from S3 and the Hub."""

from functools import cache, partial

import torch

from aviary.config.schema import S3Mirror
from aviary.errors import SetupError
from aviary.modeling import packed
from aviary.weights import packed_files
from aviary.weights.gguf.folder import gguf_folder
from aviary.weights.hub import fetch_from_hub
from aviary.weights.s3 import fetch_from_s3
from tests.engine import test_kv_moves, test_packed
from tests.support.ggufs import write_gguf
from tests.support.hub import COMMIT, running_hub, use_hub
from tests.support.s3 import CREDENTIALS, shared_s3
from tests.support.service import free_port


def prepare(request):
    """Return the tiny checkpoint, and an empty AVIARY_CACHE."""
    folder = request.getfixturevalue("tmp_path") / "cache"
    request.getfixturevalue("monkeypatch").setenv("AVIARY_CACHE", str(folder))
    return request.getfixturevalue("tiny"), folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def packed_weights(damage, request):
    (tiny, _), monkeypatch = prepare(request), request.getfixturevalue("monkeypatch")
    monkeypatch.setenv("AVIARY_PACKED_GB", "1")
    monkeypatch.setattr(packed, "MIN_CACHED_BYTES", 0)
    _, _, logits = test_packed.load(tiny)
    [entry] = packed_files.oldest_first()
    damage(entry.path)
    for must_be_new in (True, False):
        is_new, _, again = test_packed.load(tiny)
        assert is_new == must_be_new and torch.equal(again, logits)


def kv_blocks(damage, request):
    tiny, _ = prepare(request)

    def answer():
        return test_kv_moves.answer(test_kv_moves.tiered(tiny, disk_gb=1))

    first = answer()
    for path in test_kv_moves.files()[::4]:
        damage(path)
    second = answer()
    assert second.cached_tokens < 288 and second.logprobs == first.logprobs
    # A start finds one damaged block in a prefix, and writes that again.
    assert any(answer().cached_tokens == 288 for _ in range(5))


def gguf_file(name, damage, request):
    tiny, cache_folder = prepare(request)
    path = write_gguf(tiny, cache_folder.with_name("model.gguf"))
    before = contents(folder := gguf_folder(path))
    damage(folder / name)
    assert contents(gguf_folder(path)) == before


def jax_program(damage, request):
    import jax
    from jax._src import compilation_cache

    from aviary.kernels.xla.compilation_cache import set_compilation_cache

    folder, monkeypatch = prepare(request)[1] / "jax", request.getfixturevalue("monkeypatch")
    monkeypatch.setattr(compilation_cache, "get_file_cache", compilation_cache.get_file_cache)
    request.addfinalizer(compilation_cache.reset_cache)
    for name, value in {"compilation_cache_dir": None, "persistent_cache_min_compile_time_secs": 0}.items():
        request.addfinalizer(partial(jax.config.update, f"jax_{name}", getattr(jax.config, f"jax_{name}")))
        jax.config.update(f"jax_{name}", value)

    def start_and_run():
        compilation_cache.reset_cache()
        set_compilation_cache(folder)
        assert jax.jit(lambda value: value * 3 + 1)(2) == 7
        [path] = folder.glob("*lambda*")
        return path, path.stat().st_mtime_ns

    path, _ = start_and_run()
    damage(path)
    damaged = path.is_file() and path.read_bytes()
    assert start_and_run() == start_and_run() and path.read_bytes() != damaged


@cache
def bucket_of(tiny):
    port, client = shared_s3()
    for file in tiny.iterdir():
        client.put_object(Bucket="private", Key=f"damage/{file.name}", Body=file.read_bytes())
    return port


def s3_copy(name, damage, request):
    (tiny, cache_folder), monkeypatch = prepare(request), request.getfixturevalue("monkeypatch")
    port = bucket_of(tiny)
    for variable, value in (CREDENTIALS | {"no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(variable, value)
    monkeypatch.setattr("aviary.weights.s3._LISTING_ATTEMPTS", 1)

    def copy(port):
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        mirror = S3Mirror(bucket_uri="s3://private/damage")
        return fetch_from_s3(mirror, cache_folder, weights=True, progress=lambda *_: None)

    damage(copy(port) / name)
    try:
        without_bucket = contents(copy(free_port()))
    except SetupError as error:
        assert "the download failed" in str(error)
    else:
        assert without_bucket == contents(tiny)
    assert contents(copy(port)) == contents(copy(free_port())) == contents(tiny)


def hub_file(name, damage, request):
    (tiny, cache_folder), monkeypatch = prepare(request), request.getfixturevalue("monkeypatch")
    with running_hub(tiny) as hub:

        def fetch(*, weights=True):
            use_hub(hub, cache_folder, monkeypatch)
            return fetch_from_hub("acme/gated", None, weights=weights, progress=lambda *_: None)

        snapshot = fetch(weights=name.endswith(".safetensors"))
        damage((snapshot.parents[1] / name).resolve())
        assert contents(fetch()) == contents(tiny)


GGUF_FILES = ("config.json", "tokenizer.json", "generation_config.json", "model.gguf.index.json", ".checksum")
S3_FILES = ("model.safetensors", "chat_template.jinja", ".model.safetensors.xxh3", "../current")
HUB_FILES = (f"trees/{COMMIT}.json", "refs/main", f"snapshots/{COMMIT}/model.safetensors")
CASES = {
    "packed-v2": packed_weights,
    "kv-v1": kv_blocks,
    "jax-v2": jax_program,
    **{f"gguf-v2 {name}": partial(gguf_file, name) for name in GGUF_FILES},
    **{f"s3-v1 {name}": partial(s3_copy, name) for name in S3_FILES},
    **{f"hub {name.replace(COMMIT, 'COMMIT')}": partial(hub_file, name) for name in HUB_FILES},
}
