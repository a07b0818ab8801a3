"""The peak memory of all of `aviary batch`'s processes, as the input grows. Linux only.

PYTHONPATH=. python benchmarks/batch_memory.py 10000 100000
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.checkpoints import make_tiny


def batch_command(model, folder, requests):
    """Write the requests to a file in `folder`, and return the command that answers it."""
    (folder / "in.jsonl").write_text("".join(f"{json.dumps(request)}\n" for request in requests))
    files = ["--input", folder / "in.jsonl", "--output", folder / "out.jsonl"]
    return [sys.executable, "-m", "aviary.cli", "batch", "--model", model, *files, "--restart", "--json"]


def memory_of(command):
    """Shared pages are counted once."""
    total = 0
    with suppress(psutil.Error):
        for process in [command, *command.children(recursive=True)]:
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = make_tiny(folder / "tiny")
        for rows in map(int, sys.argv[1:]):
            bodies = ({"prompt": f"Bird {n} stood in the water", "max_tokens": 4} for n in range(rows))
            requests = (
                {"custom_id": str(n), "url": "/v1/completions", "body": b} for n, b in enumerate(bodies)
            )
            command = psutil.Popen(batch_command(model, folder, requests), stdout=subprocess.DEVNULL)
            began, peak = time.monotonic(), 0
            while command.poll() is None:
                peak = max(peak, memory_of(command))
                time.sleep(0.5)
            assert command.returncode == 0
            seconds = time.monotonic() - began
            print(f"{rows:,} rows: {peak / 1e6:,.0f} MB at the peak, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
