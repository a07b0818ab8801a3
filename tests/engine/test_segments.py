"""A turn tokenizes and hashes only what is new in it, and gets the ids and digests of the whole."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, pre_tokenizers

from aviary.config.schema import ModelConfig
from aviary.engine.core.sequence import STRETCH_BLOCKS, Sequence
from aviary.engine.inputs import segments, tokenizer
from aviary.engine.inputs.processor import InputProcessor
from aviary.engine.inputs.segments import SegmentCache
from aviary.engine.limits import resolve_limits
from aviary.engine.request import Conversation, Request
from aviary.kernels.batch import BLOCK_TOKENS
from tests.support.engines import model_file, tokenizer_of

MARKERS = ["<a>", "<a>b", "b<a", "><", "<c>", " <d>", "word", "<e><e>", "<|im_end|>", "</s>", "<|eot|>"]
pieces = st.lists(st.sampled_from([*MARKERS, *" \n\t<>abe1é🦉", "  ", "the heron", "<e>"]), max_size=12)
turns = st.lists(pieces.map("".join), min_size=1, max_size=6)
flags = st.fixed_dictionaries(
    dict.fromkeys(
        ["lstrip", "rstrip", "single_word", "normalized", "special"], st.sampled_from([0, 0, 1]).map(bool)
    )
)


@pytest.fixture
def short_segments(monkeypatch):
    for module in (segments, tokenizer):
        monkeypatch.setattr(module, "SEGMENT_CHARACTERS", 1)


@pytest.mark.parametrize("kind", ["bytes", "prefix space", "sentencepiece", "metaspace"])
@settings(max_examples=150)
@given(added=st.dictionaries(st.sampled_from(MARKERS), flags, max_size=5), turns=turns)
def test_the_ids_are_those_of_the_whole_however_added_tokens_match(
    tiny, heron, short_segments, kind, added, turns
):
    backend = Tokenizer.from_file(
        str((tiny if kind in ("bytes", "prefix space") else heron) / "tokenizer.json")
    )
    if kind == "prefix space":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    elif kind == "metaspace":
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.add_tokens([AddedToken(text, **own) for text, own in added.items()])

    def whole(text, max_tokens=None):
        return tuple(backend.encode(text, add_special_tokens=False).ids)

    cache = SegmentCache(backend, MARKERS, whole)
    for count in range(1, len(turns) + 1):
        for text in ("".join(turns[:count]), "".join(turns[1:count])):
            assert tuple(cache.encode(text, "key", None)) == whole(text)


@pytest.mark.parametrize("name", ["smol", "tiny", "heron"])
@settings(max_examples=40)
@given(turns=turns, max_tokens=st.integers(0, 40))
def test_a_growing_text_has_the_ids_of_the_whole_even_after_one_was_cut(
    request, short_segments, name, turns, max_tokens
):
    own = tokenizer_of(request.getfixturevalue(name))
    for count in range(1, len(turns) + 1):
        whole = own.encode(text := "".join(turns[:count]))
        assert len(own.encode(text, max_tokens=max_tokens, scope="key")) >= min(max_tokens + 1, len(whole))
        assert own.encode(text, scope="key") == whole


def tokenized_characters(folder, monkeypatch, **scheduler):
    """Return a function that sends a chat of so many turns, and tells how much of it was tokenized."""
    config = ModelConfig.model_validate(model_file(folder, scheduler=scheduler))
    processor, lengths = InputProcessor(config, folder), []
    encode = processor.tokenizer.encode

    def counting(text, *, scope=None, **options):
        lengths.append(len(text) if scope is None else 0)
        return encode(text, scope=scope, **options)

    monkeypatch.setattr(processor.tokenizer, "encode", counting)

    def send(count, **request):
        roles = ["user", "assistant"] * count
        messages = [{"role": roles[at], "content": f"Heron {at}. " * 250} for at in range(count)]
        lengths.clear()
        asked = Request(prompts=(Conversation(messages=tuple(messages)),), **request)
        processor.prepare(asked, resolve_limits(config, 10**6))
        return sum(lengths)

    return send


def test_a_turn_tokenizes_only_its_end_and_nothing_is_shared_across_keys_or_salts(tiny, monkeypatch):
    send = tokenized_characters(tiny, monkeypatch)
    assert send(19, tenant="a") > 40_000
    assert send(21, tenant="a") < 6000
    assert send(21, tenant="b") > 40_000
    assert send(21, tenant="a", cache_salt="salt") > 40_000


def test_nothing_is_kept_without_prefix_caching(tiny, monkeypatch):
    send = tokenized_characters(tiny, monkeypatch, prefix_caching=False)
    assert min(send(19), send(19)) > 40_000


def test_the_oldest_segments_make_room(tiny, monkeypatch):
    monkeypatch.setattr(segments, "CACHE_BYTES", 150_000)
    send = tokenized_characters(tiny, monkeypatch)
    first = send(5, tenant="a")
    assert send(5, tenant="a") < first / 10
    send(21, tenant="b")
    assert send(5, tenant="a") > first / 2


def test_recalled_digests_are_the_sequences_own():
    tokens, known = list(range(3 * STRETCH_BLOCKS * BLOCK_TOKENS + 20)), {}
    blocks = len(tokens) // BLOCK_TOKENS
    variants = [
        {"tokens": tokens},
        {"tokens": tokens},
        {"tokens": [*tokens[:1500], 0, *tokens[1501:]]},
        {"tokens": tokens, "cache_scope": "another key"},
        {"tokens": tokens, "salts": {70: b"an image"}},
    ]
    stretches = []
    for fields in variants:
        recalling, plain = Sequence(**fields), Sequence(**fields)
        recalling.recall_digests(known)
        assert list(map(recalling.digest, range(blocks))) == list(map(plain.digest, range(blocks)))
        stretches.append(len(known))
    assert stretches == [3, 3, 5, 8, 10]
