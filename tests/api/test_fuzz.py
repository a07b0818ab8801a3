"""The parsers that we wrote, on damaged input. Each gives a result or one of our errors, and nothing else."""

import json
from contextlib import suppress
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aviary.batch.files.columns import DEFAULT_COLUMNS
from aviary.batch.files.location import Location
from aviary.batch.files.source import Source
from aviary.batch.files.survey import choose_layout
from aviary.cluster.version import ModelVersion
from aviary.config.loader import load_models
from aviary.config.schema import ModelConfig
from aviary.engine.formats.known import TOOL_FORMATS
from aviary.errors import AviaryError
from aviary.offline.rows import openai_record
from aviary.rows.results import finish
from tests.api.test_answers import FEED_CALL, RING_CALL, read
from tests.support.batches import jsonl, request
from tests.support.paths import ROOT

NOISE = [
    *"{}[]()<>\"':,;=|&*!?#%\\`- \t\r\n\0",
    "\ufeff",
    "é",
    "null",
    "1e999",
    "-1",
    "<<: ",
    "---\n",
    "```",
    "!!set ",
    "&a ",
    "*a",
]


@st.composite
def damaged(draw, samples):
    text = draw(st.sampled_from(samples))
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(text)))
        stop = start + draw(st.sampled_from([0, 0, 1, 3, 20]))
        text = text[:start] + draw(st.sampled_from([*NOISE, "", text[start:stop] * 2])) + text[stop:]
    return text


CALLS = {
    "hermes": f"<think>H</think>S<tool_call>{FEED_CALL}</tool_call><tool_call>{RING_CALL}</tool_call>",
    "mistral": f"[TOOL_CALLS] [{FEED_CALL}, {RING_CALL}]",
    "llama3": f"{FEED_CALL.replace('arguments', 'parameters')}; {RING_CALL}",
    "pythonic": '[feed(seeds=[1, {"a": None}], name="b\\"c"), ring()]',
    "qwen3_coder": "<tool_call>\n<function=feed><parameter=seeds>\n4\n</parameter></function></tool_call>",
}


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=300)
@given(st.data())
def test_a_damaged_tool_call_reads_the_same_however_it_is_cut(name, data):
    text = data.draw(damaged([CALLS[name]]))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    pieces = [text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])]
    parts, ending = read(TOOL_FORMATS[name], [text])
    assert read(TOOL_FORMATS[name], pieces) == (parts, ending)
    assert {called for kind, called in parts if kind == "call"} <= {"feed", "ring"}


@settings(max_examples=400)
@given(damaged([path.read_text() for path in sorted(ROOT.glob("models/*.yaml"))]))
def test_a_damaged_model_file_loads_or_is_named(tmp_path, text):
    (path := tmp_path / "model.yaml").write_text(text)
    try:
        [config] = load_models([str(path)])
    except AviaryError as error:
        assert "model.yaml" in str(error)
    else:
        assert ModelConfig.model_validate_json(config.model_dump_json(exclude_unset=True)) == config


INPUTS = {
    "csv": 'id,prompt\n1,"Hi, ""héron"""\n2,"two\nlines"\n3,plain\n',
    "tsv": "id\tprompt\n1\tHi\n2\tHo\n",
    "json": json.dumps([{"prompt": "Hi"}, {"messages": [{"role": "user", "content": "Ho"}]}]),
    "jsonl": jsonl(request(name, prompt="Hi") for name in "abc").decode(),
}


@pytest.mark.parametrize("kind", INPUTS)
@settings(max_examples=150)
@given(st.data())
def test_a_damaged_batch_input_gives_rows_that_can_be_written_or_is_refused(tmp_path, kind, data):
    (path := tmp_path / f"input.{kind}").write_text(data.draw(damaged([INPUTS[kind]])), newline="")
    version = ModelVersion(config=ModelConfig(engine_config={"model_id": "tiny"}), footprint=None)
    rows = []
    with suppress(AviaryError):
        source = Source(Location(str(path)), DEFAULT_COLUMNS, None)
        rows = list(choose_layout(source, version, {}, None, False, print).rows(source.entries()))
    assert [row.position for row in rows] == list(range(len(rows)))
    for row in rows:
        assert (
            json.loads(finish(row, row.error or AviaryError("No."), openai_record).record)["custom_id"]
            == row.custom_id
        )
