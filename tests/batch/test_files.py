"""Inputs and outputs, with no engine."""

import datetime
import gzip
import json
import shutil
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from aviary.batch.checkpoint import JobCheckpoint, describe_model
from aviary.batch.files.columns import DEFAULT_COLUMNS
from aviary.batch.files.location import Location
from aviary.batch.files.output import output_format, write_output
from aviary.batch.files.source import Source
from aviary.batch.files.survey import choose_layout, count_rows
from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.errors import AviaryError
from aviary.rows.journal import Finished, Usage
from aviary.rows.requests import URLS
from aviary.rows.results import finish
from aviary.storage.s3_store import S3Store
from tests.support.batches import jsonl, parse, request
from tests.support.wire import user

CONFIG = ModelConfig(engine_config={"model_id": "tiny"})
ROWS = [{"id": "1", "prompt": 'Hi, "héron"; hi'}, {"id": "2", "prompt": "two\nlines"}]
CSV = 'id,prompt\n1,"Hi, ""héron""; hi"\n2,"two\nlines"\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(name, content, column=None, encoding=None, chat=False, **parameters):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        source = Source(Location(str(tmp_path / name)), [column] if column else DEFAULT_COLUMNS, encoding)
        release, notes = ModelVersion(config=CONFIG, footprint=None), []
        layout = choose_layout(source, release, parameters, column, chat, notes.append)
        count_rows(source, layout, CONFIG, notes.append)
        rows, values = list(layout.rows(source.entries())), [entry.value for entry in source.entries()]
        return SimpleNamespace(source=source, layout=layout, rows=rows, values=values, notes=notes)

    return read


SAVED = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n\x1a".encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-be"),
    "fenced": lambda text: f"```\n{text}\n```\n\n".encode(),
    "fenced with a language": lambda text: f"\n```csv\r\n{text}\n```".encode(),
    "capitals": lambda text: text.replace("prompt", "PROMPT").encode(),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize(
    ("name", "text"), [("a.csv", CSV), ("a.jsonl", JSONL), ("a.json", json.dumps(ROWS, indent=2))]
)
def test_a_file_reads_the_same_however_it_was_saved(read, name, text, save):
    assert read(name, save(text)).values == ROWS


def test_a_fence_inside_a_file_is_text(read):
    assert [row["prompt"] for row in read("a.txt", "```\na\n```\n\nb\n```\n").values] == ["a", "```", "b"]
    assert [row["prompt"] for row in read("a.txt", "a\n```\n").values] == ["a", "```"]


SPELLINGS = {
    "semicolons": ("a.csv", CSV.replace("id,", "id;").replace(',"', ';"') + ";\n"),
    "excel-preamble": ("a.CSV", "sep=,\nMy prompts,\n,\n" + CSV),
    "spaces": ("a.csv", CSV.replace("id,", "id, ").replace(',"', ', "')),
    "utf-16-tabs": ("a.txt", CSV.replace("id,", "id\t").replace(',"', '\t"').encode("utf-16")),
    "title": ("a.csv", "Messages\n" + CSV.replace("two\nlines", "two\r\nlines")),
    "utf-32": ("a.csv", CSV.encode("utf-32")),
    "gzip": ("a.csv.gz", gzip.compress(CSV.encode())),
    "lines-named-json": ("a.json", JSONL),
    "lines-named-txt": ("a.txt", JSONL),
    "array-named-jsonl": ("a.jsonl", json.dumps(ROWS)),
    "indented-lines": ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
}


# Without ids, gzip's timestamp would be in one, and xdist's workers would disagree.
@pytest.mark.parametrize(("name", "content"), SPELLINGS.values(), ids=SPELLINGS)
def test_other_spellings_of_a_format(read, name, content):
    assert read(name, content).values == ROWS


def test_text_one_column_and_other_encodings(read):
    wanted = [{"prompt": "[A] Hi, héron"}, {"prompt": "Owl"}]
    assert read("a.txt", "[A] Hi, héron\r\n\r\nOwl").values == wanted
    assert read("a.csv", "Prompt\n[A] Hi, héron\nOwl").values == wanted
    assert read("a.json", '["[A] Hi, héron", "Owl"]').values == wanted
    assert read("a.csv", CSV.encode("cp1252"), encoding="cp1252").values == ROWS


def test_the_delimiter_is_the_one_that_sets_the_prompts_apart(read):
    assert read("a.csv", "prompt;Preis, EUR\nHi, du;1,5\n").values == [
        {"prompt": "Hi, du", "Preis, EUR": "1,5"}
    ]
    assert read("a.csv", '"",' * 3000 + '"prompt"\n' + "," * 3000 + "Hi").values == [{"prompt": "Hi"}]


def test_the_kind_of_prompt_chooses_the_route(read):
    rows = [
        {"prompt": "Hi"},
        {"prompt": [1, 2]},
        {"messages": user("Hi")},
        {"messages": json.dumps(user("Hi"))},
    ]
    bodies = [{"prompt": "Hi"}, {"prompt": [1, 2]}, {"messages": user("Hi")}, {"messages": user("Hi")}]
    common = {"model": "tiny", "seed": 1}
    assert [row.body for row in read("a.jsonl", jsonl(rows), seed=1).rows] == [common | b for b in bodies]
    [row] = read("a.csv", "Question\nHi", column="question", chat=True, seed=1).rows
    assert (row.url, row.body) == ("/v1/chat/completions", common | bodies[2])


def test_requests_for_another_model_run_only_if_none_names_ours(read):
    foreign = request(1, prompt="Hi", model="gpt", seed=2)
    found = read("a.jsonl", jsonl([foreign]), seed=1, top_k=4)
    assert found.rows[0].body == {"model": "tiny", "prompt": "Hi", "seed": 2, "top_k": 4}
    assert "other models" in found.notes[0]
    assert read("a.jsonl", jsonl([foreign, request(2, prompt="Hi")])).rows[0].body["model"] == "gpt"


def test_a_tsv_without_quoting_keeps_its_quotes(read):
    prompts = ['"Hi," she said.', 'A 5" egg', '"Wren" or "lark"']
    table = "id\tprompt\n" + "".join(f"{n}\t{prompt}\n" for n, prompt in enumerate(prompts))
    assert [value["prompt"] for value in read("a.tsv", table).values] == prompts
    for broken in ('3\t"The first of two lines', '3\t"He said "hi"\nand left"'):
        assert "quotes do not pair up" in str(read("a.tsv", table + broken).rows[3].error)
    with pytest.raises(AviaryError, match="quotes do not pair up"):
        read("a.tsv", '"id"\t"prompt"\n"a1"\t"He said \\"hi\\""')  # As R writes it.


def test_a_bad_row_spoils_only_itself(read):
    def faults(name, content):
        return [(row.line, str(row.error).split(".")[0].split(":")[0]) for row in read(name, content).rows]

    assert faults("a.csv", 'id,prompt\n1,"open\n2,fine\n\n3,a,b\n4,\n5,"fine"\n') == [
        (2, "The row is not valid CSV"),
        (3, "None"),
        (5, "The row has 3 cells, and the header 2"),
        (6, "The row has no prompt or messages"),
        (7, "None"),
    ]
    lines = ['[{"prompt": ', {"prompt": "Hi"}, {"prompt": 4}, {"prompt": "x" * 16_000_000}, {"prompt": "Hi"}]
    assert faults("a.jsonl", jsonl(lines)) == [
        (1, "The line is not valid JSON"),
        (2, "None"),
        (3, "prompt must be a text, a list of token ids or of messages"),
        (4, "The line is longer than the limit of 16,000,000 characters"),
        (5, "None"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "id;text\n1;Hi", "no column 'prompt' or 'messages'. The columns are: 'id', 'text'"),
        ("a.csv", "id,text,kind\n1,Hi,answer\n2,Yo,prompt\n3,Hey,answer", "no column"),
        ("a.csv", "text\nHi\nprompt\nHey", "no column"),
        ("a.jsonl", '{"text": "Hi"}', "The columns are: 'text'"),
        ("a.csv", CSV.encode("cp1252"), "line 2 is not valid UTF-8.*--encoding"),
        ("a.csv", "prompt,id,id\nHi,1,2", "two columns are named 'id'"),
        ("a.csv", b"PK\x03\x04", "Excel"),
        ("a.json", '[\n{"prompt": "Hi"},\n{"prompt": }\n]', "line 3 is not valid JSON"),
        ("a.json", '[\n{"prompt": "Hi"},', "cut short"),
        ("a.json", "[" * 100_000 + "]" * 100_000, "nested too deeply"),
        ("a.parquet", b"PAR1 and no more", "damaged"),
        ("a.csv.gz", b"plain", "cannot be read"),
        ("a.jsonl", "\n", "no row that can be run"),
        ("a.jsonl", jsonl([{"prompt": "Hi", "messages": user("Hi")}]), "Line 1: .*both.*--column"),
    ],
    ids=range(14),
)
def test_a_file_that_cannot_run_is_refused_with_the_cause(read, name, content, words):
    with pytest.raises(AviaryError, match=words):
        read(name, content)


def test_a_bad_parameter_is_refused_before_any_row_runs(read):
    with pytest.raises(AviaryError, match="top_p"):
        read("a.csv", CSV, top_p=4)


BODIES = {
    "/v1/chat/completions": {"messages": [user("Hi")]},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/embeddings": {"input": "Hi"},
    "/v1/rerank": {"query": "Owls", "documents": ["Wrens"]},
    "/v1/score": {"text_1": "Owls", "text_2": "Wrens"},
}


@pytest.mark.parametrize("url", URLS)
def test_every_route_s_requests_are_taken_and_its_parameters_checked(read, url):
    content = jsonl([request(1, url, **BODIES[url])])
    assert [(row.url, row.error) for row in read("a.jsonl", content).rows] == [(url, None)]
    with pytest.raises(AviaryError, match="top_n"):
        read("a.jsonl", content, top_n="many")


def write(found, path):
    usage = {"prompt_tokens": 1, "completion_tokens": 2}
    body = {"choices": [{"text": "a\u2028b", "finish_reason": "stop"}], "usage": usage}
    records = (finish(row, row.error or body, found.layout.record).record for row in found.rows)
    with path.open("wb") as file:
        write_output(file, output_format(Location(str(path))), found.source, found.layout, records)
    return path


def test_every_output_format_keeps_the_other_columns(read, tmp_path):
    rows = [{"prompt": "Hi", "error": None, "mixed": 1, "late": None, "empty": {}}] * 1500
    rows += [{"prompt": "Hi", "error": "theirs", "mixed": [2], "late": 0.5, "empty": {}}, "{broken"]
    found = read("a.jsonl", jsonl(rows))
    records = parse(write(found, tmp_path / "b.jsonl").read_text())
    assert records == json.loads(write(found, tmp_path / "b.json").read_text())
    assert records[1500].items() >= (rows[1500] | {"generated_text_2": "a\u2028b", "error_2": None}).items()
    assert records[1501]["error_2"]["line"] == 1502
    table = parquet.read_table(write(found, tmp_path / "b.parquet")).to_pylist()
    assert table[1500] == records[1500] | {"mixed": "[2]", "empty": "{}"}
    assert table[1501]["error_2"] == records[1501]["error_2"]


def test_parquet_columns_keep_their_types(read, tmp_path):
    columns = {
        "Prompt": ["Hi"],
        "day": [datetime.date(2024, 2, 1)],
        "price": [Decimal("1.50")],
        "raw": [b"\xff"],
    }
    table = pa.table(columns | {"small": pa.array([1], pa.int8()), "nan": [float("nan")]})
    parquet.write_table(table, tmp_path / "made")
    found = read("a.parquet", (tmp_path / "made").read_bytes())
    written = parquet.read_table(write(found, tmp_path / "b.parquet"))
    assert written.select(table.column_names).schema == table.schema
    [record] = parse(write(found, tmp_path / "b.jsonl").read_text())
    assert record.items() >= {"prompt": "Hi", "day": "2024-02-01", "price": "1.50", "nan": None}.items()


def test_a_checkpoint_resumes_only_its_own_job(tmp_path):
    def saved(settings, restart=False):
        return JobCheckpoint(output, settings, restart=restart, overwrite=False).open_journal()

    output = Location(str(tmp_path / "out.jsonl"))
    saved({"seed": 0})  # It saves no row, so it holds up nothing.
    journal = saved({"seed": 1})
    for position in (2, 0, 2):
        journal.add(Finished(position, False, Usage(1, 1), f'"{position}"'))
        journal.save()
    assert list(saved({"seed": 1}).records()) == ['"0"', '"2"'] and journal.usage.output_tokens == 2
    with pytest.raises(AviaryError, match=r"changed since it began: seed.*--restart"):
        saved({"seed": 2})
    journal = saved({"seed": 2}, restart=True)
    assert journal.rows == 0
    journal.add(Finished(0, False, Usage(), "0"))
    journal.save()
    (tmp_path / ".out.jsonl.resume/job.json").write_text('{"version": 3, "settings": {}}')
    with pytest.raises(AviaryError, match="later version"):
        saved({"seed": 2})


def test_a_sentence_with_the_word_prompt_is_no_header(read):
    lines = ["Use these in a sentence: quick, prompt, late", "Hi"]
    assert [value["prompt"] for value in read("a.txt", "\n".join(lines)).values] == lines
    assert [value["prompt"] for value in read("a.csv", "\n".join(["prompt", *lines])).values] == lines


def test_token_ids_may_be_an_array(read):
    assert read("a.txt", "Hi").layout.row(0, None, {"prompt": np.array([1, 2])}).body["prompt"] == [1, 2]


def test_mixed_columns_stay_apart(read, tmp_path):
    rows = [{"prompt": "Hi", "a": 1.5, "b": "1"}, {"prompt": "Hi", "a": True, "b": 1}]
    table = parquet.read_table(write(read("a.jsonl", jsonl(rows)), tmp_path / "b.parquet"))
    assert (table["a"].to_pylist(), table["b"].to_pylist()) == (["1.5", "true"], ['"1"', "1"])


def test_a_changed_template_is_another_model(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "tiny")
    config = ModelConfig(engine_config={"model_id": "tiny", "hf_model_id": str(folder)})
    before = describe_model(config)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert describe_model(config) != before


def test_spellings_of_one_s3_object_are_equal():
    assert Location("s3://b//x.jsonl").absolute == Location("s3://b/x.jsonl").absolute


def test_a_delete_that_s3_refuses_is_an_error(monkeypatch):
    store = S3Store("s3://b")
    store._client = SimpleNamespace(delete_objects=lambda **_: {"Errors": [{"Code": "AccessDenied"}]})
    monkeypatch.setattr(store, "_keys", lambda _: ["parts/1"])
    with pytest.raises(AviaryError, match="AccessDenied"):
        store.delete_folder("parts")
