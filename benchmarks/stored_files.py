"""What the routes of files and batches cost: a page among 100,000, and the largest legal requests.

    PYTHONPATH=. python benchmarks/stored_files.py pages|limits [--s3] [--records N]

`pages` starts from the last release's records, so its first request includes making their index.
`limits` prints each request's seconds, the growth of the service's memory, and /health's longest wait.
With --s3 the state is in SeaweedFS, whose `weed` must be on the PATH. Linux only.
"""

import argparse
import json
import os
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import httpx
import psutil

from aviary.storage.stores import open_store
from tests.support.batches import jsonl, request, submit, wait_for
from tests.support.checkpoints import make_tiny
from tests.support.engines import model_file
from tests.support.s3 import CREDENTIALS, running_s3
from tests.support.service import Service

UPLOAD_BYTES, LINE_BYTES = 200_000_000, 16_000_000


def old_records(count):
    for number in range(count):
        digits = f"{10**18 + number * 10**9:016x}{number:016x}"
        file = {"id": f"file-{digits}", "bytes": 0, "purpose": "vision" if number > 1 else "batch"}
        yield f"batches-v1/files/everyone/file-{digits}", file
        shown = {"id": f"batch_{digits}", "status": "completed", "model": "tiny", "expires_at": 1}
        batch = {"owner": "everyone", "shown": shown, "output_lifetime_s": None, "result_ids": []}
        yield f"batches-v1/batches/everyone/batch_{digits}", batch


def time_pages(service):
    paths = ["files?purpose=batch&limit=1", "files?limit=20", "files?limit=20&order=asc", "batches", "files"]
    with httpx.Client(base_url=f"{service.url}/v1/", timeout=3600, trust_env=False) as http:
        for path in paths:
            first, *later = (http.get(path).raise_for_status().elapsed.total_seconds() for _ in range(4))
            print(f"{path:32} first {first:8.3f} s, then {median(later):.3f} s", flush=True)


@contextmanager
def watching(service, name):
    process, ended, samples = psutil.Process(service.process.pid), threading.Event(), []
    before, began = process.memory_info().rss, time.monotonic()
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Resets the peak.

    def probe():
        with httpx.Client(trust_env=False, timeout=60) as http:
            while not ended.wait(0.02):
                samples.append(http.get(f"{service.url}/health").elapsed.total_seconds())

    (thread := threading.Thread(target=probe)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
    peak = int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    growth, wait = (peak - before) / 1e6, max(samples, default=0)
    print(f"{name:40} {time.monotonic() - began:6.1f} s {growth:6.0f} MB   /health {wait:.2f} s", flush=True)


def filled_with(**body):
    """Return as many rows with this body as an upload may hold."""
    line = json.dumps(request("ID", **body), ensure_ascii=False, separators=(",", ":")).encode()
    count = min(UPLOAD_BYTES // (len(line) + 8), 1_000_000)
    return b"\n".join(line.replace(b"ID", b"%d" % number, 1) for number in range(count))


def try_limits(service):
    client, good = service.client().with_options(timeout=900), jsonl([request("a", prompt="Hi")])
    for name, piece in {"text": b"heron ", "line ends and dashes": b"\r\n--"}.items():
        with watching(service, f"upload of {name}"):
            file = client.files.create(file=piece * (UPLOAD_BYTES // len(piece)), purpose="batch")
    with watching(service, "download"):
        client.files.content(file.id)
    # `user` is only carried, so those with it measure the rows and not their tokenizing.
    inputs = {
        "one line of 200 MB": lambda: good + b"x" * (UPLOAD_BYTES - 1000),
        "a million bad lines": lambda: jsonl({"custom_id": f"{n:0100}"} for n in range(999_999)) + good,
        "lines of 16 MB": lambda: filled_with(prompt="Hi", user="x" * (LINE_BYTES - 200)),
        "the same with an emoji": lambda: filled_with(prompt="Hi", user="🐦" + "x" * (LINE_BYTES - 200)),
        "16 million emojis a line": lambda: good + filled_with(prompt="Hi", user="🐦" * (LINE_BYTES - 200)),
        "prompts of 16 MB": lambda: filled_with(prompt="heron " * (LINE_BYTES // 6 - 100)),
        "lines of 1 MB": lambda: filled_with(prompt="Hi", user="x" * 1_000_000),
        "lines of 99,000 objects": lambda: filled_with(
            prompt="Hi", user=[dict.fromkeys("abc", "de")] * 99_000
        ),
        "lines of 1.5 million numbers": lambda: filled_with(prompt="Hi", user=[123456] * 1_499_000),
    }
    for name, make in inputs.items():
        content = make()
        with watching(service, f"batch of {name}"):
            wait_for(client, submit(client, content))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("part", choices=["pages", "limits"])
    parser.add_argument("--s3", action="store_true")
    parser.add_argument("--records", type=int, default=100_000)
    args = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        state, env = str(folder / "state"), {}
        if args.s3:
            port, _ = stack.enter_context(running_s3(folder))
            state, env = "s3://private", CREDENTIALS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
            env["AWS_EC2_METADATA_DISABLED"] = "true"

        os.environ.update(env, AWS_MAX_ATTEMPTS="10")
        store = open_store(state)
        for name, record in old_records(args.records if args.part == "pages" else 0):
            store.write(name, json.dumps(record).encode())
        service = stack.enter_context(Service(folder, env))
        service.start(model_file(make_tiny(folder / "tiny")), flags=["--embedded", "--state", state])
        {"pages": time_pages, "limits": try_limits}[args.part](service)


if __name__ == "__main__":
    main()
