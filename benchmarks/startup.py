"""How long each client command takes from its start to its first request, which nothing answers."""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMANDS = (
    "--help",
    "query --help",
    "models",
    "metadata -m a",
    "query -m a -p b",
    "stream -m a -p b",
    "chat",
    "evaluate --evaluator a",
)
ROUNDS = 7


def main() -> None:
    aviary = Path(sys.executable).with_name("aviary")
    with socket.socket() as deaf, tempfile.TemporaryDirectory() as folder:
        deaf.bind(("127.0.0.1", 0))
        env = os.environ | {"AVIARY_URL": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        answers = {"p": [{"model": name, "result": name} for name in "ab"]}
        Path(folder, "aviary-output.json").write_text(json.dumps(answers))
        for command in COMMANDS:
            seconds = []
            for _ in range(ROUNDS):
                start = time.perf_counter()
                result = subprocess.run([aviary, *command.split()], env=env, cwd=folder, capture_output=True)
                seconds.append(time.perf_counter() - start)
                if result.returncode and b"No service answers" not in result.stderr:
                    sys.exit(result.stderr.decode())
            print(
                f"aviary {command:<24} median {statistics.median(seconds):.2f} s, most {max(seconds):.2f} s"
            )


if __name__ == "__main__":
    main()
