import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from aviary.engine.outputs.reasoning import ReasoningCounter
from aviary.engine.outputs.text import TextStream
from aviary.engine.request import Reasoning
from tests.support.engines import tokenizer_of

texts = st.text("abé🦜", max_size=20)


@given(texts, st.lists(texts.filter(bool).map(lambda text: text[:3]), max_size=3))
def test_a_stream_sends_the_text_before_the_first_stop_and_holds_back_only_what_it_must(text, stops):
    stream, sent, data = TextStream(stops), "", text.encode()
    for end in range(1, len(data) + 1):
        sent += stream.push(data[end - 1 : end])
        known = data[:end].decode(errors="ignore")
        if stream.stop_string:
            assert sent == known[: min(known.find(stop) for stop in stops if stop in known)]
            return
        assert not any(stop in known for stop in stops)
        held = known.removeprefix(sent)
        assert not held or any(stop.startswith(held) for stop in stops)
    assert sent + stream.flush() == text


@pytest.mark.parametrize("model", ["tiny", "heron", "smol"])
def test_the_vocabulary_decodes_as_transformers_does(request, model):
    folder = request.getfixturevalue(model)
    ours, theirs = tokenizer_of(folder), AutoTokenizer.from_pretrained(folder)

    @given(st.text(st.characters(codec="utf-8", exclude_characters="▁")))
    def check(text):
        tokens = ours.encode(text)
        assert list(tokens) == theirs.encode(text)
        assert ours.vocabulary.decode(tokens) == theirs.decode(tokens, skip_special_tokens=True)

    check()


@pytest.mark.parametrize(
    ("pieces", "has_begun", "count"),
    [
        (["<think>", "a", "b", "</think>", "c"], False, 4),
        (["\n", "<th", "ink>", "a</thi", "nk>c", "d"], False, 5),
        (["a", "</think>", "<think>", "b"], True, 2),
        (["a", "<think>", "b"], False, 0),
        (["<think>", "a"], False, 2),
    ],
)
def test_reasoning_is_counted_from_the_tokens(pieces, has_begun, count):
    counter = ReasoningCounter(Reasoning("<think>", "</think>", has_begun))
    assert sum(counter.count(piece.encode()) for piece in pieces if not counter.is_over) == count
