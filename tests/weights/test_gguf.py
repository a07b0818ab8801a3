"""GGUF files, as llama.cpp's tools write them."""

import json
import os
from hashlib import sha256

import gguf
import pytest
import torch
from safetensors.torch import load_file

from aviary.batch.checkpoint import JobCheckpoint, describe_model, first_version_names
from aviary.batch.files.location import Location
from aviary.config.loader import load_models
from aviary.engine.request import Conversation
from aviary.errors import SetupError
from aviary.kernels.native import NativeKernels
from aviary.kernels.reference.kernels import ReferenceKernels
from aviary.rows.journal import Finished, Usage
from aviary.weights.fetch import fetch
from aviary.weights.snapshot import fingerprint
from tests.support.checkpoints import make_tiny
from tests.support.engines import (
    NATIVE,
    all_logits,
    footprint_of,
    make_engine,
    model_file,
    reference_logits,
    reference_model,
    tokenizer_of,
)
from tests.support.families import TOKENS
from tests.support.ggufs import dequantize, needs_llama_cpp, quantize, write_gguf
from tests.support.local import ThreadBackend, serving
from tests.support.rounding import reference_for
from tests.support.service import Service
from tests.support.wire import Api

TEXT = "The héron's 12345 fish,\n\n  and  the owl 🦉<|eot|> slept."


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AVIARY_CACHE", str(tmp_path / "cache"))


def open_gguf(path):
    return fetch(load_models([str(path)])[0].engine_config, weights=True)


def assert_matches(folder, reference):
    logits = all_logits(folder, ReferenceKernels(torch.float32), TOKENS)
    torch.testing.assert_close(logits, reference_logits(reference, TOKENS), atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """K-quants need rows of 256."""
    folder = tmp_path_factory.mktemp("wide")
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    original = make_tiny(folder / "original", **shape, num_hidden_layers=2, initializer_range=0.05)
    return original, write_gguf(original, folder / "model.gguf")


@needs_llama_cpp
@pytest.mark.parametrize(
    "kind",
    ["F16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_XS"],
)
def test_each_type_gives_the_weights_that_the_gguf_package_reads(wide, tmp_path, kind):
    original, whole = wide
    folder, restored = (
        open_gguf(path := quantize(whole, kind)),
        dequantize(path, original, tmp_path / "restored"),
    )
    if not kind.startswith("IQ"):  # Those are rounded to 8 bits.
        assert_matches(folder, restored)
    kernels = NativeKernels(NATIVE[0], 1, compacts=False)
    exact = reference_logits(restored, TOKENS)
    rounding_loss = (all_logits(folder, reference_for(kernels), TOKENS) - exact).abs().max()  # Of the inputs.
    assert (all_logits(folder, kernels, TOKENS) - exact).abs().max() < 0.06 + rounding_loss
    footprint = footprint_of(path)
    assert (footprint.weight_format, footprint.worker_bytes) == (
        "gguf",
        (pytest.approx(kernels.weight_bytes, rel=0.1),),
    )
    assert kind[:2] in ("Q2", "Q3", "IQ") or kernels.weight_bytes < 1.05 * path.stat().st_size


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_the_tokenizer_and_the_template_come_from_the_file(tmp_path, sentencepiece):
    original = make_tiny(tmp_path / "original", sentencepiece=sentencepiece)
    theirs, ours = map(tokenizer_of, (original, open_gguf(write_gguf(original, tmp_path / "model.gguf"))))
    for prompt in (TEXT, Conversation(messages=({"role": "user", "content": TEXT},))):
        assert ours.tokenize(prompt, add_special_tokens=True) == theirs.tokenize(
            prompt, add_special_tokens=True
        )
    assert ours.vocabulary.pieces == theirs.vocabulary.pieces


def test_a_split_file_loads_and_a_changed_one_is_read_again(tiny, tmp_path):
    write_gguf(tiny, tmp_path / "owl.gguf", split_max_tensors=12)
    first, _, last = sorted(tmp_path.glob("owl*.gguf"))
    assert load_models([str(first)])[0].model_id == "owl"
    assert_matches(folder := open_gguf(first), tiny)
    last.write_bytes(last.read_bytes()[:-64] + bytes(64))
    assert fingerprint(open_gguf(first)) != fingerprint(folder)
    last.unlink()
    with pytest.raises(SetupError, match=r"00003-of-00003\.gguf: no such file"):
        open_gguf(first)


def test_what_cannot_be_read_is_refused_by_name(tiny, tmp_path):
    content = write_gguf(tiny, path := tmp_path / "model.gguf").read_bytes()
    for damaged in (content[:-999], content[:999], b"<html>Sign in</html>", b""):
        path.write_bytes(damaged)
        with pytest.raises(SetupError, match="cut short, damaged or not a GGUF file"):
            open_gguf(path)
    with pytest.raises(SetupError, match="pre-tokenizer, 'auk', is not known"):
        open_gguf(write_gguf(tiny, path, pre="auk"))
    with pytest.raises(SetupError, match="architecture 'rwkv7' cannot be read"):
        open_gguf(
            write_gguf(tiny, path, change=lambda writer: writer.add_string("general.architecture", "rwkv7"))
        )
    more = load_file(tiny / "model.safetensors") | {"blk.0.attn_sinks.weight": torch.ones(6)}
    with pytest.raises(SetupError, match="attn_sinks"):
        make_engine(open_gguf(write_gguf(tiny, path, tensors=more)))
    with pytest.raises(SetupError, match="no such file"):
        load_models(["absent.gguf"])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.attention.clamp_kqv", 8.0),
        ("llama.logit_scale", 0.5),
        ("llama.attention.causal", False),
        ("llama.pooling_type", 4),
        ("llama.expert_gating_func", 2),
        ("llama.rope.scaling.type", "longrope"),
        ("tokenizer.ggml.remove_extra_whitespaces", True),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(tiny, tmp_path, key, value):
    def change(writer):
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    with pytest.raises(SetupError, match=f"its setting {key} .*cannot be honoured"):
        open_gguf(write_gguf(tiny, tmp_path / "model.gguf", change=change))


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_a_file_that_pools_is_an_embedder_and_ends_each_text_as_it_says(variant, tmp_path, dtype):
    def change(writer):
        writer.add_pooling_type(gguf.PoolingType.LAST)
        writer.add_add_eos_token(True)

    path = write_gguf(original := variant("qwen3"), tmp_path / "model.gguf", change=change)
    with serving(ThreadBackend(model_file(path, "wren", init={"dtype": dtype}))) as url:
        [entry] = Api(url, "wren").post("/v1/embeddings", input=TEXT)["data"]
        Api(url, "wren").chat("Hi", 400)
    tokens = torch.tensor([[*tokenizer_of(original).encode(TEXT), 2]])
    state = reference_model(original).model(tokens).last_hidden_state[0, -1]
    assert torch.tensor(entry["embedding"]) @ (state / state.norm()) == pytest.approx(1, abs=1e-3)


def test_control_tokens_keep_their_spelling_and_their_ids(tmp_path):
    special = "<\uff5cUser\uff5c>"  # As DeepSeek writes its own.
    original = make_tiny(tmp_path / "original", added=[special])
    ours = tokenizer_of(open_gguf(write_gguf(original, tmp_path / "model.gguf")))
    assert ours.encode(f"a{special}b") == tokenizer_of(original).encode(f"a{special}b")
    assert ours.added_tokens == tokenizer_of(original).added_tokens


@pytest.mark.slow
@needs_llama_cpp
def test_a_real_q4_k_m_file_answers(smol, tmp_path):
    path = quantize(write_gguf(smol, tmp_path / "model.gguf", pre="smollm"), "Q4_K_M")
    assert tokenizer_of(open_gguf(path)).encode(TEXT) == tokenizer_of(smol).encode(TEXT)
    with Service(tmp_path) as service:
        service.start({"engine_config": {"model_id": "smol", "hf_model_id": str(path)}}, flags=["--embedded"])
        question = [{"role": "user", "content": "What is the capital of France?"}]
        [choice] = (
            service.client().chat.completions.create(model="smol", messages=question, temperature=0).choices
        )
    assert ("Paris" in choice.message.content, choice.finish_reason) == (True, "stop")


def test_a_file_with_no_ending_is_known_by_its_first_bytes(tiny, tmp_path):
    """Ollama stores its files so."""
    assert_matches(open_gguf(write_gguf(tiny, tmp_path / "sha256-0a1b")), tiny)


def test_a_batch_resumes_on_the_same_weights_whenever_they_were_written(tiny, other_tiny, tmp_path):
    def open_journal():
        [config] = load_models([str(path)])
        options = {"restart": False, "overwrite": False, "renamed": first_version_names(config)}
        return JobCheckpoint(output, describe_model(config), **options).open_journal()

    path, output = write_gguf(tiny, tmp_path / "model.gguf"), Location(str(tmp_path / "out.jsonl"))
    (journal := open_journal()).add(Finished(0, False, Usage(), "0"))
    journal.save()
    times = path.stat().st_atime_ns, path.stat().st_mtime_ns
    path.touch()
    assert open_journal().rows == 1

    os.utime(path, ns=times)
    earlier = sha256(repr([(str(path), path.stat().st_size, times[1])]).encode()).hexdigest()[:16]
    settings = describe_model(load_models([str(path)])[0]) | {"weights": earlier}
    record = tmp_path / ".out.jsonl.resume/job.json"
    current = record.read_bytes()
    record.write_text(json.dumps({"version": 1, "settings": settings}))
    assert open_journal().rows == 1

    record.write_bytes(current)
    os.utime(write_gguf(other_tiny, path), ns=times)
    with pytest.raises(SetupError, match="changed since it began: weights"):
        open_journal()
