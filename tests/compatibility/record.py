"""Records a release's surface, and a file in each of its stored formats. Run it with that release's Python:

PYTHON -P -m tests.compatibility.record tests/compatibility/COMMIT    (with this checkout's tests on its path)
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import yaml
from safetensors.numpy import save

from aviary.config.schema import S3Mirror
from aviary.weights.s3 import fetch_from_s3
from tests.compatibility.surface import facts
from tests.support import batches, s3
from tests.support.browser import Explorer, chromium
from tests.support.checkpoints import SMOL, download
from tests.support.service import AVIARY, Service, eventually, free_port
from tests.support.wire import user

S3_PORT = 999  # It is part of the copy's name, and nothing listens there when the copy is opened.
ROWS = [
    batches.request(n, model="wren", prompt=f"Bird {n}", max_tokens=30, temperature=0, ignore_eos=True)
    for n in range(12)
]
STREAM = {"model": "wren", "prompt": "One, two, three,", "max_tokens": 8, "temperature": 0, "stream": True}
_SAVED_MODELS = """
import sys
from aviary.cluster.connection import join_cluster
join_cluster(None)  # It makes Ray's settings, so Ray is imported after it.
from aviary.cluster.ray_private import load_from_cluster
open(sys.argv[1], "wb").write(load_from_cluster("models-v3"))
"""
_CONVERSATIONS = """async () => {
  const { result: database } = await new Promise((resolve) => {
    indexedDB.open("aviary-v1-conversations").onsuccess = ({ target }) => resolve(target);
  });
  const reading = database.transaction("conversations").objectStore("conversations").getAll();
  return new Promise((resolve) => (reading.onsuccess = () => resolve(reading.result)));
}"""


def model(name, revision):
    engine = {"model_id": name, "hf_model_id": SMOL, "model_init_kwargs": {"revision": revision}}
    engine["generation"] = {"stopping_sequences": ["###"], "generate_kwargs": {"top_k": 40}}
    return {"engine_config": engine, "deployment_config": {"max_ongoing_requests": 1}}


def record_service(out, scratch, revision):
    with Service(scratch) as service:
        service.start(model("wren", revision), model("lark", revision), flags=["--state", str(out / "state")])
        http, client = service.api().http, service.client()
        surface = facts(http, service.report("status"))
        (out / "surface.txt").write_text("".join(f"{fact}\n" for fact in sorted(surface)))
        [record] = (scratch / "cache/services-v1").iterdir()
        paths = {"token_path": "token", "logs": "logs"}  # They are this machine's.
        (out / "service.json").write_text(json.dumps(json.loads(record.read_text()) | paths))
        subprocess.run(
            [sys.executable, "-P", "-c", _SAVED_MODELS, out / "saved-models"], env=service.env, check=True
        )
        for name, winner in (("one", "wren"), ("two", "wren"), ("three", None)):
            ballot = {"id": name, "answers": [{"model": "wren"}, {"model": "lark"}], "winner": winner}
            http.post("/explorer/api/votes", json=ballot).raise_for_status()
        with chromium() as browser, Explorer(browser, service.url, color_scheme="light") as explorer:
            explorer.open("chat")
            explorer.page.get_by_role("combobox").select_option("wren")
            explorer.page.get_by_label("Max tokens").fill("77")
            explorer.button("Switch theme").click()
            explorer.make_say("A wren is small.")
            conversations = eventually(lambda: explorer.page.evaluate(_CONVERSATIONS))
            (out / "conversations.json").write_text(json.dumps(conversations))
            (out / "browser.json").write_text(explorer.page.evaluate("JSON.stringify(localStorage)"))
        batches.wait_for(client, batches.submit(client, batches.jsonl(ROWS[:2])))
        unfinished = batches.submit(client, batches.jsonl(ROWS))
        eventually(lambda: batches.saved_records(out / f"state/batches-v1/work/{unfinished.id}/parts"))
        for process in service.processes():
            process.kill()


def record_guarded_service(out, scratch, revision):
    """Record keys, aliases, usage, a rollback's history, stored answers and an event's id."""
    flags = ["--embedded", "--state", str(out / "guarded-state")]
    with Service(scratch).start(model("wren", revision), model("lark", revision), flags=flags) as service:
        service.apply(model("wren", revision) | {"deployment_config": {"max_ongoing_requests": 2}})
        service.command("alias", "bird", "wren=90", "lark=10")
        limits = {
            "reader": ["--model", "bird"],
            "spent": ["--tokens-per-month", "5"],
            "writer": [],
            "gone": [],
        }
        keys = {name: service.report("keys", "add", name, *limits[name])["key"] for name in limits}
        for key in keys.values():
            service.api("bird", key).complete("A bird", max_tokens=8, ignore_eos=True)
        service.command("keys", "revoke", "gone")
        client, short = service.client(keys["writer"]), {"model": "wren", "store": True}
        first = client.responses.create(input="Name a bird.", max_output_tokens=16, **short)
        second = client.responses.create(
            input="Another.", previous_response_id=first.id, max_output_tokens=16, **short
        )
        chat = client.chat.completions.create(messages=user("Hello"), max_tokens=8, **short)
        api = service.api(key=keys["writer"])
        answers = {
            "keys": keys,
            "responses": [api.get(f"/v1/responses/{each.id}") for each in (first, second)],
            "input_items": api.get(f"/v1/responses/{second.id}/input_items")["data"],
            "chat": api.get(f"/v1/chat/completions/{chat.id}"),
            "stream": list(api.lines("/v1/completions", {"x-aviary-resumable": "1"}, **STREAM)),
            "usage": service.report("usage")["usage"],
        }
        (out / "guarded.json").write_text(json.dumps(answers, indent=1))


def record_job(out, scratch, revision):
    (job := out / "job").mkdir()
    (job / "model.yaml").write_text(yaml.safe_dump(model("wren", revision)))
    (job / "in.jsonl").write_bytes(batches.jsonl(ROWS))
    command = [AVIARY, "batch", "--model", "model.yaml", "--input", "in.jsonl", "--output", "out.jsonl"]
    with subprocess.Popen(command, cwd=job, env=os.environ | {"AVIARY_CACHE": str(scratch)}) as process:
        eventually(lambda: batches.saved_records(job / ".out.jsonl.resume/parts"), 240)
        process.terminate()


def record_s3_copy(out, scratch):
    ports = iter([S3_PORT])
    (folder := scratch / "s3").mkdir()
    with (
        patch.object(s3, "free_port", lambda: next(ports, None) or free_port()),
        s3.running_s3(folder) as (_, client),
    ):
        files = {"config.json": b"{}", "tokenizer.json": b"{}", "model.safetensors": save({"a": np.ones(2)})}
        for name, content in files.items():
            client.put_object(Bucket="public", Key=f"wren/{name}", Body=content)
        fetch_from_s3(mirror(), out, weights=True, progress=lambda *_: None)


def mirror():
    endpoint = f"http://127.0.0.1:{S3_PORT}"
    return S3Mirror(bucket_uri="s3://public/wren", endpoint_url=endpoint, s3_sync_args=["--no-sign-request"])


def main(out):
    out.mkdir()
    snapshot = download(SMOL)
    shutil.copytree(snapshot.parents[1] / ".aviary-v1", out / ".aviary-v1")
    with tempfile.TemporaryDirectory() as scratch:
        record_s3_copy(out, Path(scratch))
        record_job(out, Path(scratch), snapshot.name)
        record_guarded_service(out, Path(scratch), snapshot.name)
        record_service(out, Path(scratch), snapshot.name)
    (out / "time").write_text(f"{time.time():.0f}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
