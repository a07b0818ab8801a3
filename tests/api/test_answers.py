"""Tool calls and reasoning, in each family's format and however the text is cut."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aviary.engine.formats.description import ChatFormat, pieces
from aviary.engine.formats.known import TOOL_FORMATS
from aviary.engine.inputs.turn_grammar import turn_grammar
from aviary.engine.outputs.answer import Answer, join_parts
from aviary.engine.request import Delta, Prepared, Tools
from tests.support.engines import job, make_engine, run, tokenizer_of

HERMES, MISTRAL, LLAMA3, XML = map(TOOL_FORMATS.get, ("hermes", "mistral", "llama3", "qwen3_coder"))
FEED = {"name": "feed", "parameters": {"properties": {"seeds": {"enum": [1, 4]}}, "required": ["seeds"]}}
CALLS = [("call", "feed"), ("arguments", '{"seeds": "a}\\"{"}'), ("call", "ring"), ("arguments", "{}")]
FEED_CALL, RING_CALL = '{"name": "feed", "arguments": {"seeds": "a}\\"{"}}', '{"name": "ring"}'


def tools(mode="auto", parallel=True):
    return Tools(functions=(FEED, {"name": "ring"}), mode=mode, allowed=("feed", "ring"), parallel=parallel)


def read(layout, texts, finish="stop", given_tools=None):
    answer = Answer(
        Prepared(jobs=(), prompt_tokens=0, chat_format=ChatFormat(tools=layout)), given_tools or tools()
    )
    parts = [part for piece in texts for part in answer.push(Delta(text=piece))] + answer.push(
        Delta(finish=finish)
    )
    return [(part.kind, part.text) for part in join_parts(parts)], answer.finish


@pytest.mark.parametrize(
    ("layout", "text", "parts"),
    [
        (HERMES, f"<tool_call>\n{FEED_CALL}\n</tool_call>\n<tool_call>\n{RING_CALL}\n</tool_call>", CALLS),
        (HERMES, f"Yes.\n<tool_call>{FEED_CALL}</tool_call>", [("content", "Yes."), *CALLS[:2]]),
        (HERMES, '<tool_call>{"arguments": {"seeds": "a}\\"{"}, "name": "feed"}</tool_call>', CALLS[:2]),
        (MISTRAL, f"[TOOL_CALLS] [{FEED_CALL}, {RING_CALL}]", CALLS),
        (LLAMA3, f"{FEED_CALL.replace('arguments', 'parameters')}; {RING_CALL}", CALLS),
        (
            HERMES,
            f"<think>\nHm.</think>\n\n<tool_call>{RING_CALL}</tool_call>",
            [("reasoning", "Hm."), *CALLS[2:]],
        ),
        (
            HERMES,
            "<think>a < b</think>So <think> stays.",
            [("reasoning", "a < b"), ("content", "So <think> stays.")],
        ),
        (
            HERMES,
            f"<think>Try <tool_call>{RING_CALL}</tool_call>?</think>No.",
            [("reasoning", f"Try <tool_call>{RING_CALL}</tool_call>?"), ("content", "No.")],
        ),
        (
            XML,
            "<tool_call>\n<function=ring>\n<parameter=a>\n</parameter> b\n\n</parameter>"
            "\n<parameter=c>\nTrue\n</parameter>",
            [("call", "ring"), ("arguments", '{"a": "</parameter> b\\n", "c": true}')],
        ),
        (
            TOOL_FORMATS["pythonic"],
            "[ring(\n  a='x\n\\'y', b=[true, None])]",
            [("call", "ring"), ("arguments", '{"a": "x\\n\'y", "b": [true, null]}')],
        ),
        (
            replace(XML, has_cdata=True),
            "<tool_call><function=ring><parameter=a><![CDATA[<b>]]></parameter></function></tool_call>",
            [("call", "ring"), ("arguments", '{"a": "<b>"}')],
        ),
        (HERMES, "</think>\n\nHoot.", [("content", "Hoot.")]),
        (HERMES, "1 <tool 2 <tool_call> no call ", None),
        (HERMES, '<tool_call>{"name": "unknown"}</tool_call>', None),
        (LLAMA3, '{"answer": 42} is JSON', None),
        (LLAMA3, " Plain words {", None),
    ],
)
def test_an_answer_is_split_the_same_way_wherever_it_is_cut(layout, text, parts):
    parts = parts or [("content", text)]

    @settings(max_examples=30)
    @given(st.sets(st.integers(0, len(text))))
    def check(cuts):
        edges = sorted({0, len(text), *cuts})
        assert read(layout, [text[start:stop] for start, stop in pairwise(edges)]) == (
            parts,
            "tool_calls" if parts[-1][0] == "arguments" else "stop",
        )

    check()


def test_without_parallel_calls_only_the_first_is_kept():
    text = f"[TOOL_CALLS][{FEED_CALL}, {RING_CALL}]"
    assert read(MISTRAL, [text], given_tools=tools(parallel=False)) == (CALLS[:2], "tool_calls")


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_turn_that_is_cut_anywhere_shows_no_markup(name):
    layout = TOOL_FORMATS[name]
    text = layout.write([("feed", {"seeds": 4}), ("ring", {})][: 2 if layout.between else 1])
    assert read(layout, text)[0][:2] == [("call", "feed"), ("arguments", '{"seeds": 4}')]
    for stop in range(len(text)):
        parts, finish = read(layout, text[:stop], "length", tools("required"))
        assert finish == "length" and all(kind != "content" for kind, _ in parts), text[:stop]


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_any_mixture_of_markup_is_read_the_same_way_whole_and_in_pieces(name):
    layout = TOOL_FORMATS[name]
    words = [*pieces(layout.write([("feed", {"seeds": "a"}), ("ring", {})])), "<think>", "</think>", "x"]
    starts = [layout.write([("feed", {"seeds": "a"})])[:stop] for stop in range(0, 100, 9)]

    @settings(max_examples=150)
    @given(st.lists(st.sampled_from(words + starts), max_size=12), st.sampled_from(["stop", "length"]))
    def check(chosen, finish):
        text = "".join(chosen)
        assert read(layout, [text], finish) == read(layout, text, finish) == read(layout, chosen, finish)

    check()


@pytest.mark.parametrize("layout", TOOL_FORMATS.values(), ids=TOOL_FORMATS)
def test_a_random_model_makes_valid_required_calls_in_every_format(tiny, layout):
    grammar = turn_grammar(
        ChatFormat(tools=layout), tokenizer_of(tiny).added_tokens, tools("required"), None, "none"
    )
    jobs = [
        job([11], 1000, seed=seed, grammar=grammar, ignore_eos=False, shown_tokens=(6, 7))
        for seed in range(8)
    ]
    for output in run(make_engine(tiny), *jobs):
        parts, finish = read(layout, [output.text], output.finish, tools("required"))
        assert finish == "tool_calls"
        for (_, name), (_, arguments) in zip(parts[::2], parts[1::2], strict=True):
            assert json.loads(arguments) in {"feed": [{"seeds": 1}, {"seeds": 4}], "ring": [{}]}[name]
