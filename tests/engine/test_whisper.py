"""Whisper on Aviary's kernels, against transformers."""

from dataclasses import replace

import pytest
import torch
import transformers

from aviary.engine.request import Recording
from aviary.engine.speech.search import Hypothesis, Search
from aviary.kernels.gpu.kernels import TritonKernels
from aviary.kernels.native import NativeKernels
from aviary.kernels.reference.kernels import ReferenceKernels
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.speech.whisper import Feed, Whisper
from tests.support.checkpoints import WHISPER, download, perturb
from tests.support.engines import NATIVE, job, make_engine, run
from tests.support.sounds import SENTENCE, decode, encode, needs_voice, speak


@pytest.fixture(scope="module")
def random_whisper(tmp_path_factory):
    sizes = {"attention_heads": 2, "ffn_dim": 96}
    config = transformers.WhisperConfig(
        **{f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0),
        encoder_layers=1,
        decoder_layers=2,
        vocab_size=100,
        d_model=64,
        num_mel_bins=8,
        max_source_positions=50,
        max_target_positions=40,
        init_std=0.1,
    )
    torch.manual_seed(0)
    perturb(model := transformers.WhisperForConditionalGeneration(config).eval())
    model.save_pretrained(folder := tmp_path_factory.mktemp("whisper"))
    return folder, model.requires_grad_(False)


@pytest.mark.parametrize("name", ["torch", "triton", *NATIVE])
def test_beams_of_two_recordings_match_transformers(random_whisper, name):
    folder, model = random_whisper
    if name == "triton":
        kernels = TritonKernels(torch.float16, "cuda" if torch.cuda.is_available() else "cpu", processors=2)
    else:
        kernels = ReferenceKernels(torch.float32) if name == "torch" else NativeKernels(name, 2)
    torch.manual_seed(0)
    whisper, spectrograms = Whisper(Checkpoint(folder), kernels, 16, slots=3, beams=2), torch.randn(3, 8, 100)
    for slot in (2, 0):
        whisper.encode(slot, spectrograms[slot])
    feeds = {2: Feed([range(1, 16)]), 0: Feed([[7]])}
    texts = {slot: [list(feed.tokens[0])] for slot, feed in feeds.items()}
    for step, parents in enumerate([(0, 0), (1, 0), (1, 1)]):  # One crosses the end of a block.
        whisper.decode(feeds)
        new = [[20 + step], [30 + step]]
        feeds = {slot: Feed(new, len(own[0]), parents) for slot, own in texts.items()}
        texts = {
            slot: [own[at] + token for at, token in zip(parents, new, strict=True)]
            for slot, own in texts.items()
        }
    for slot, logits in whisper.decode(feeds).items():
        wanted = model(spectrograms[[slot] * 2], decoder_input_ids=torch.tensor(texts[slot])).logits[:, -1]
        torch.testing.assert_close(logits, wanted, rtol=0, atol=2e-4 if name == "torch" else 0.05)


@pytest.fixture(scope="module")
def engine():
    return make_engine(download(WHISPER))


def hearing(samples, **settings):
    return replace(job([]), recording=Recording(encode(samples), **settings))


@needs_voice
def test_a_recording_reads_the_same_alone_in_a_batch_and_resumed(engine):
    sentence = "and the heron stood in the shallow water, while the owl slept in the old tree, " * 7
    jobs = [hearing(decode(speak(sentence))), hearing(decode(speak(SENTENCE)), temperature=0.5)]
    alone, together = [run(engine, each)[0] for each in jobs], run(engine, *jobs)
    assert [each.segments for each in alone] == [each.segments for each in together]
    assert {segment.temperature for segment in alone[1].segments} == {0.5}
    engine.add("first", engine.prepare(jobs[0]))
    while not (deltas := engine.step()):
        pass
    engine.abort("first")
    [(_, window)] = deltas
    window.extend(*run(engine, replace(jobs[0], generated=tuple(window.tokens))))
    assert (window.segments, window.audio_seconds) == (alone[0].segments, alone[0].audio_seconds)
    assert len({segment.seek for segment in window.segments}) > 1


@needs_voice
@pytest.mark.parametrize(
    ("attempts", "kept"),
    [
        ([("ha " * 99, -0.1, True), ("Owls hunt.", -0.3, True)], 1),  # A loop within a segment.
        ([("Owls hunt.|" * 30, -0.1, False), ("Owls hunt.", -0.3, True)], 1),  # One that never ends.
        ([("Owls hunt.|" * 9, -0.1, True)], 0),  # A speaker who repeats.
        ([("Awls hint.", -1.2, True), ("Owls hint.", -1.1, True), ("Owls hunt.", -0.9, True)], 2),
        ([("ha " * 99, -0.1, True), ("Owls hint.", -1.1, True), *[("Awls.", -2, True)] * 4], 1),
    ],
)
def test_an_unlikely_or_looping_window_is_tried_again_warmer(engine, monkeypatch, attempts, kept):
    def scripted(_, prompt, temperature, seed, is_stuck):
        yield Feed([prompt])
        text, avg_logprob, has_ended = attempts[round(temperature * 5)]
        zero, tokens = tokenizer.convert_tokens_to_ids("<|0.00|>"), []
        for at, part in enumerate(filter(None, text.split("|"))):
            tokens += [zero + at, *tokenizer.encode(part, add_special_tokens=False), zero + at + 1]
        return Hypothesis(tuple(tokens), avg_logprob * (len(tokens) + 1), has_ended)

    tokenizer = transformers.AutoTokenizer.from_pretrained(download(WHISPER))
    monkeypatch.setattr(Search, "run", scripted)
    [whole] = run(engine, hearing(decode(speak(SENTENCE))))
    assert (whole.text, whole.segments[0].temperature) == (attempts[kept][0].replace("|", ""), kept / 5)
