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

S3_PORT = 999  # It is part of the copy's name, and nothing listens there when the copy is opened.
ROWS = [
    batches.request(n, model="wren", prompt=f"Bird {n}", max_tokens=30, temperature=0, ignore_eos=True)
    for n in range(12)
]
_SAVED_MODELS = """
import sys
from importlib import import_module, util
home = "aviary.cluster" if util.find_spec("aviary.cluster") else "aviary.serving"
import_module(f"{home}.connection").join_cluster(None)
load = import_module(f"{home}.ray_private").load_from_cluster
open(sys.argv[1], "wb").write(load("models-v3") or load("models-v2"))
"""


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
            (out / "browser.json").write_text(explorer.page.evaluate("JSON.stringify(localStorage)"))
        batches.wait_for(client, batches.submit(client, batches.jsonl(ROWS[:2])))
        unfinished = batches.submit(client, batches.jsonl(ROWS))
        eventually(lambda: batches.saved_records(out / f"state/batches-v1/work/{unfinished.id}/parts"))
        for process in service.processes():
            process.kill()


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
        record_service(out, Path(scratch), snapshot.name)
    (out / "time").write_text(f"{time.time():.0f}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
