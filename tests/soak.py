"""Ten minutes of mixed load on two sharded replicas of SmolLM2-135M, with a fault every minute.

python -m tests.soak [MINUTES]
"""

import json
import os
import signal
import statistics
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

from tests.support.checkpoints import SMOL, download
from tests.support.engines import model_file
from tests.support.service import Service
from tests.support.streams import SteadyLoad, stream

SCHEMA = {"type": "object", "properties": {"bird": {"enum": ["owl", "wren"]}, "count": {"enum": [1, 2]}}}
SCHEMA |= {"required": ["bird", "count"], "additionalProperties": False}
TOOL = {"type": "function", "function": {"name": "report", "parameters": SCHEMA}}
REQUESTS = [
    {"prompt": "Tell me about owls.", "max_tokens": 150},
    {"prompt": "We counted the herons by the weir. " * 40, "max_tokens": 20},
    {"prompt": "Name three birds.", "max_tokens": 40, "n": 3, "frequency_penalty": 0.5},
    {
        "prompt": "Report a bird.",
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    },
    {"prompt": "Report a bird.", "tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False},
]
FAULTS = [(victim, number) for victim in (0, 1, "replica") for number in (signal.SIGKILL, signal.SIGSTOP)]


def snapshot(service):
    service.replicas("smol", 2)
    status = service.status()
    memory_mb = sum(process.memory_full_info().pss for process in service.processes()) / 1e6
    return {
        "actors": len(status["actors"]),
        "placement_groups": status["placement_groups"],
        "memory_mb": round(memory_mb),
    }


def soak(service, model, minutes):
    client = service.client()
    expected = [stream(client, "smol", **request) for request in REQUESTS]

    def ask(number):
        answer = stream(client, "smol", **REQUESTS[number % len(REQUESTS)])
        return answer.same_answer(expected[number % len(REQUESTS)]), answer.pause_s

    faults, snapshots = cycle([*FAULTS, ("rollover", None)]), []
    with SteadyLoad(ask, clients=4) as load:
        for _ in range(minutes):
            started, (victim, number) = time.monotonic(), next(faults)
            replica = max(service.replicas("smol", 2), key=lambda each: each["load"]["running"])
            if victim == "rollover":
                service.apply(model, flags=["--force"])
            else:
                os.kill((replica if victim == "replica" else replica["workers"][victim])["pid"], number)
            time.sleep(max(started + 60 - time.monotonic(), 0))
            snapshots.append(snapshot(service))
            print(victim, number and number.name, snapshots[-1], file=sys.stderr, flush=True)
    memory = [each["memory_mb"] for each in snapshots]
    return {
        "requests": len(load.answers) + len(load.errors),
        "lost": list(map(repr, load.errors)),
        "wrong": sum(not right for right, _ in load.answers),
        "longest_pause_s": round(max(pause for _, pause in load.answers), 1),
        "left_over": len({(each["actors"], each["placement_groups"]) for each in snapshots}) > 1,
        "memory_mb": memory,
        "memory_growth": round(statistics.median(memory[-3:]) / statistics.median(memory[:3]) - 1, 3),
    }


def main():
    two = {"autoscaling_config": {"min_replicas": 2}}
    model = model_file(
        download(SMOL), "smol", scaling={"num_workers": 2, "pipeline_stages": 2}, deployment=two
    )
    with tempfile.TemporaryDirectory() as folder, Service(Path(folder)) as service:
        report = soak(service.start(model), model, int(sys.argv[1]) if sys.argv[1:] else 10)
    print(json.dumps(report))
    sys.exit(bool(report["lost"] or report["wrong"] or report["left_over"] or report["memory_growth"] > 0.05))


if __name__ == "__main__":
    main()
