"""Tool calls and reasoning, in each family's format and however the text is cut."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aviary.engine.inputs.tool_grammar import tool_grammar
from aviary.engine.outputs.answer import Answer, join_parts
from aviary.engine.request import Delta, Prepared, Tools
from aviary.engine.tool_formats import HERMES, LLAMA3, MISTRAL, detect_tool_format
from tests.support.engines import job, make_engine, run, tokenizer_of

FEED = {"name": "feed", "parameters": {"properties": {"seeds": {"enum": [1, 4]}}, "required": ["seeds"]}}
CALLS = [("call", "feed"), ("arguments", '{"seeds": "a}\\"{"}'), ("call", "ring"), ("arguments", "{}")]
FEED_CALL, RING_CALL = '{"name": "feed", "arguments": {"seeds": "a}\\"{"}}', '{"name": "ring"}'


def tools(mode="auto", parallel=True):
    return Tools(functions=(FEED, {"name": "ring"}), mode=mode, allowed=("feed", "ring"), parallel=parallel)


def read(layout, pieces, finish="stop", given_tools=None):
    answer = Answer(Prepared(jobs=(), prompt_tokens=0, tool_format=layout), given_tools or tools())
    parts = [part for piece in pieces for part in answer.push(Delta(text=piece))] + answer.push(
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
        pieces = [text[start:stop] for start, stop in pairwise(edges)]
        assert read(layout, pieces) == (parts, "tool_calls" if parts[-1][0] == "arguments" else "stop")

    check()


def test_without_parallel_calls_only_the_first_is_kept():
    text = f"[TOOL_CALLS][{FEED_CALL}, {RING_CALL}]"
    assert read(MISTRAL, [text], given_tools=tools(parallel=False)) == (CALLS[:2], "tool_calls")


@pytest.mark.parametrize(
    ("template", "layout"),
    [
        ("{% if tools %}<tool_call>", HERMES),
        ("{% if tools %}[AVAILABLE_TOOLS] [TOOL_CALLS]", MISTRAL),
        ("{% if tools %}<|start_header_id|>ipython<|end_header_id|>", LLAMA3),
        ("{{ messages }}", None),
    ],
)
def test_the_format_is_picked_from_the_template(template, layout):
    assert detect_tool_format(template) is layout


@pytest.mark.parametrize("layout", [HERMES, MISTRAL, LLAMA3], ids=["hermes", "mistral", "llama3"])
def test_a_random_model_makes_valid_required_calls_in_every_format(tiny, layout):
    grammar = tool_grammar(tools("required"), layout, tokenizer_of(tiny).added_tokens, None)
    jobs = [
        job([11], 1000, seed=seed, grammar=grammar, ignore_eos=False, shown_tokens=(6, 7))
        for seed in range(8)
    ]
    for output in run(make_engine(tiny), *jobs):
        parts, finish = read(layout, [output.text], output.finish, tools("required"))
        assert finish == "tool_calls"
        for (_, name), (_, arguments) in zip(parts[::2], parts[1::2], strict=True):
            assert json.loads(arguments) in {"feed": [{"seeds": 1}, {"seeds": 4}], "ring": [{}]}[name]
