"""`aviary batch` and `aviary.batch.generate`, on real Ray clusters."""

import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import warnings
from contextlib import contextmanager, suppress

import psutil
import pytest
import yaml
from pyarrow import parquet

import aviary
from tests.support.batches import (
    check_flawed_rows,
    error_of,
    flawed_rows,
    jsonl,
    parse,
    request,
    saved_records,
    text_of,
)
from tests.support.checkpoints import RERANKER, download
from tests.support.engines import model_file
from tests.support.faults.sitecustomize import POISON_SEED
from tests.support.nodes import Nodes
from tests.support.s3 import CREDENTIALS, needs_s3, running_s3
from tests.support.service import AVIARY, eventually, is_running, with_faults
from tests.support.wire import user

pytestmark = pytest.mark.slow

FEW_AT_ONCE = {"max_ongoing_requests": 4}


class Command:
    def __init__(self, folder, model, env=None):
        self.folder, self.env = folder, os.environ | {"AVIARY_CACHE": str(folder / "cache")} | (env or {})
        (folder / "model.yaml").write_text(yaml.safe_dump(model))
        self.input, self.output = "in.jsonl", "out.jsonl"

    @contextmanager
    def running(self, *flags, wrapper=()):
        files = ["--model", "model.yaml", "--input", self.input, "--output", self.output]
        with (self.folder / "log").open("w") as log:
            process = subprocess.Popen(
                [*wrapper, AVIARY, "batch", *files, "--json", *flags],
                cwd=self.folder,
                env=self.env,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        with process:
            try:
                yield process
            finally:
                process.kill()

    def summary(self, process, status=0):
        printed = process.communicate(timeout=300)[0]
        assert process.returncode == status and "Traceback" not in self.log, self.log
        return json.loads(printed)

    def run(self, *flags, status=0, wrapper=()):
        with self.running(*flags, wrapper=wrapper) as process:
            return self.summary(process, status)

    def await_rows(self, process, count):
        eventually(lambda: len(self.saved()) >= count or process.poll() is not None, 240)
        assert process.poll() is None, self.log

    def saved(self):
        return saved_records(self.folder / ".out.jsonl.resume/parts")

    @property
    def log(self):
        return (self.folder / "log").read_text()


@pytest.fixture(scope="module")
def llm(tiny):
    with aviary.LLM(tiny) as llm:
        yield llm


def test_a_killed_job_redoes_no_saved_row(tmp_path, tiny, llm):
    hurry, rows = tmp_path / "hurry", flawed_rows()
    model = model_file(tiny, runtime_env=with_faults(0.015, hurry), deployment=FEW_AT_ONCE)
    command = Command(tmp_path, model)
    (tmp_path / "in.jsonl").write_bytes(jsonl(rows))
    with command.running() as process:
        command.await_rows(process, 25)
        others = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    eventually(lambda: not any(is_running(other.pid) for other in others), 20)
    saved = command.saved()
    assert len(saved) < 60 and not (tmp_path / "out.jsonl").exists()

    (tmp_path / "in.jsonl").write_bytes(jsonl(rows[1:]))
    assert (
        "changed since it began: input, parameter top_p." in command.run("--top-p", "0.5", status=1)["error"]
    )
    (tmp_path / "in.jsonl").write_bytes(jsonl(rows))

    hurry.touch()
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,bind", "-o", "trace"]
    summary = command.run(status=3, wrapper=trace if shutil.which("strace") else ())
    assert (summary["rows"], summary["failed_rows"], summary["resumed_rows"]) == (60, 2, len(saved))
    assert summary["output_tokens"] == 40 * (58 - sum(not error_of(record) for record in saved))
    records = parse((tmp_path / "out.jsonl").read_text())
    check_flawed_rows(records)
    assert [record["custom_id"] for record in records] == [str(n) for n in range(1, 61)]
    assert all(record in records for record in saved)  # A row that was redone would have new ids.
    assert text_of(records[59]) == llm.generate("Bird 60", max_tokens=40, seed=60, ignore_eos=True)[0].text
    if shutil.which("strace"):
        hosts = re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text())
        assert hosts and set(hosts) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    else:
        warnings.warn("needs strace to check that a job contacts only loopback", stacklevel=1)

    assert command.run(status=3)["resumed_rows"] == 60
    assert "add --overwrite" in command.run("--top-p", "0.5", status=1)["error"]
    assert parse((tmp_path / "out.jsonl").read_text()) == records and command.saved() == []


def test_a_reranker_answers_rerank_and_score_requests(tmp_path):
    query, documents = "Which bird hunts at night?", ["Wrens sing at dawn.", "Owls hunt after dark."]
    rows = [
        request(1, "/v1/rerank", query=query, documents=documents),
        request(2, "/v1/score", text_1=query, text_2=documents),
    ]
    (tmp_path / "in.jsonl").write_bytes(jsonl(rows))
    model = {"engine_config": {"model_id": "tiny", "hf_model_id": str(download(RERANKER))}}
    assert Command(tmp_path, model).run()["failed_rows"] == 0
    ranked, scored = (record["response"]["body"] for record in parse((tmp_path / "out.jsonl").read_text()))
    assert [each["index"] for each in ranked["results"]] == [1, 0]
    scores = [each["relevance_score"] for each in reversed(ranked["results"])]
    assert [each["score"] for each in scored["data"]] == pytest.approx(scores, abs=1e-4)


@pytest.fixture(scope="module")
def nodes():
    with Nodes() as nodes:
        nodes.add(num_cpus=2, resources={"perch": 1})
        yield nodes


def on(nodes):
    return nodes.env | {"RAY_ADDRESS": nodes.address}


def kill_actors(title):
    killed = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if title in " ".join(process.cmdline()):
                process.kill()
                killed += 1
    assert killed


def test_two_instances_outlive_a_node_their_actors_and_a_row_that_kills_workers(tmp_path, tiny, llm, nodes):
    second, hurry = nodes.add(num_cpus=2, resources={"perch": 1}), tmp_path / "hurry"
    one_a_node = {"resources_per_worker": {"perch": 1}}  # So the lost instance cannot come back.
    model = model_file(tiny, runtime_env=with_faults(0.1, hurry), scaling=one_a_node, deployment=FEW_AT_ONCE)
    command = Command(tmp_path, model, on(nodes))
    rows = [row for row in flawed_rows(20) if isinstance(row, dict) and row["custom_id"] != "11"] * 40
    rows = [row | {"custom_id": str(n)} for n, row in enumerate(rows)]
    rows[2000] = rows[2000] | {"body": rows[2000]["body"] | {"seed": POISON_SEED}}
    (tmp_path / "in.jsonl").write_bytes(jsonl(rows))
    with command.running("--instances", "2") as process:
        eventually(lambda: command.log.count(": ready.") == 2 or process.poll() is not None, 240)
        command.await_rows(process, len(command.saved()) + 8)
        nodes.signal(second, signal.SIGKILL)
        command.await_rows(process, len(command.saved()) + 8)
        kill_actors("ray::Instance")  # It need not have been on that node.
        hurry.touch()
        assert command.summary(process, status=3)["failed_rows"] == 1
    records = parse((tmp_path / "out.jsonl").read_text())
    assert [record["custom_id"] for record in records] == [row["custom_id"] for row in rows]
    assert "Workers kept failing" in error_of(records[2000])["message"]
    bodies = [dict(row["body"]) for row in rows[:58]]
    prompts = [(body.pop("model"), body.pop("prompt"))[1] for body in bodies]
    wanted = [result.text for result in llm.generate(prompts, per_prompt=bodies)]
    assert all(text_of(record) == wanted[n % 58] for n, record in enumerate(records) if n != 2000)


@needs_s3
def test_a_sharded_instance_turns_a_table_on_s3_into_parquet(tmp_path, tmp_path_factory, tiny, nodes):
    model = model_file(tiny, scaling={"num_workers": 2}, init={"dtype": "float32"})
    with running_s3(tmp_path_factory.mktemp("s3")) as (port, s3):
        env = on(nodes) | CREDENTIALS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
        command = Command(tmp_path, model, env)
        command.input, command.output = "s3://private/in.csv", "s3://private/jobs/out.parquet"
        s3.put_object(Bucket="private", Key="in.csv", Body="Id;Question\r\n1;Hi\r\n2;\r\n".encode("utf-16"))
        flags = [
            "--column",
            "question",
            "--chat",
            "--max-tokens",
            "8",
            "--temperature",
            "0",
            "--param",
            "n=2",
        ]
        assert command.run(*flags, status=3)["failed_rows"] == 1
        content = s3.get_object(Bucket="private", Key="jobs/out.parquet")["Body"].read()
        left = [entry["Key"] for entry in s3.list_objects_v2(Bucket="private", Prefix="jobs/")["Contents"]]
    assert left == ["jobs/.out.parquet.resume/job.json", "jobs/out.parquet"]
    good, bad = parquet.read_table(io.BytesIO(content)).to_pylist()
    with aviary.LLM(tiny, dtype="float32") as llm:
        assert good["generated_text"] == [llm.chat("Hi", max_tokens=8, temperature=0)[0].text] * 2
    assert (good["Id"], bad["Id"], bad["error"]["line"]) == ("1", "2", 3)


_DATASET_PROGRAM = """
import json, sys, time, ray
from aviary.batch import generate

rows, model = json.load(sys.stdin)
generate(ray.data.from_items(rows), model)  # An earlier call, as in a notebook, must change nothing.
answers = generate(ray.data.from_items(rows), model, seed=3, max_tokens=8).take_all()
for _ in range(600):
    if all(group["state"] == "REMOVED" for group in ray.util.placement_group_table().values()):
        break
    time.sleep(0.1)
else:
    sys.exit("The instance's room was never freed.")
print("answers", json.dumps(sorted(answers, key=lambda row: row["n"])))
"""


def test_a_dataset_gains_the_answers_and_frees_its_room(tiny, llm, nodes):
    rows = [{"n": n, "error": "theirs", "messages": user(f"Bird {n}") if n else None} for n in range(5)]
    printed = subprocess.check_output(
        [sys.executable, "-c", _DATASET_PROGRAM],
        input=json.dumps([rows, str(tiny)]),
        env=os.environ | on(nodes),
        text=True,
    )
    first, *answers = json.loads(printed.partition("answers ")[2].splitlines()[0])
    assert "no prompt or messages" in first["error_2"]["message"] and first["error"] == "theirs"
    wanted = llm.chat([row["messages"] for row in rows[1:]], seed=3, max_tokens=8)
    assert [row["generated_text_2"] for row in answers] == [result.text for result in wanted]


def test_a_model_that_cannot_start_ends_the_job_with_the_cause(tmp_path, tiny, nodes):
    command = Command(tmp_path, model_file(tiny, generation={"stopping_sequences": [99999]}), on(nodes))
    (tmp_path / "in.jsonl").write_bytes(jsonl([{"prompt": "Hi"}]))
    assert "stopping_sequences has the token id 99999" in command.run(status=1)["error"]


def test_an_unexpected_error_in_an_instance_ends_the_job_with_the_cause(tmp_path, tiny, nodes):
    fault = "from aviary.rows import results\nresults._read_usage = lambda usage: usage['no such count']\n"
    (tmp_path / "sitecustomize.py").write_text(fault)
    model = model_file(tiny, runtime_env={"env_vars": {"PYTHONPATH": str(tmp_path)}})
    (tmp_path / "in.jsonl").write_bytes(jsonl([{"prompt": "Hi"}]))
    with Command(tmp_path, model, on(nodes)).running() as process:
        assert "KeyError('no such count')" in json.loads(process.communicate(timeout=120)[0])["error"]
    assert process.returncode == 1
