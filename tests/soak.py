"""Mixed load on a cluster of three nodes, while every kind of process is killed or frozen, in a seeded order.

python -m tests.soak [FAULTS [SEED]]

Half of the clients are `aviary.sdk`, which goes on with a broken stream. The others are OpenAI's SDK, which
may see an error when its router or its proxy goes. No client may get a wrong or a short answer, and while the
head is dead, answers must go on. It needs `redis-server`.
"""

import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import count, islice
from pathlib import Path

from aviary import sdk
from tests.support.checkpoints import make_tiny
from tests.support.engines import model_file
from tests.support.nodes import Nodes
from tests.support.service import Service, eventually, is_running, with_faults
from tests.support.streams import SteadyLoad, stream

SCHEMA = {"type": "object", "properties": {"bird": {"enum": ["owl", "wren"]}, "count": {"enum": [1, 2]}}}
SCHEMA |= {"required": ["bird", "count"], "additionalProperties": False}
TOOL = {"type": "function", "function": {"name": "report", "parameters": SCHEMA}}
REQUESTS = [
    {"prompt": "Tell me about owls.", "max_tokens": 150},
    {"prompt": "We counted the herons by the weir. " * 20, "max_tokens": 20},
    {"prompt": "Name three birds.", "max_tokens": 80, "n": 3, "frequency_penalty": 0.5},
    {"prompt": "Report.", "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    {"prompt": "Report.", "tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False},
]
ACTORS = {"router": "router", "proxy": "ProxyActor", "coordinator": "Coordinator"}
FAULTS = [
    (kind, number) for kind in ("worker", "replica", *ACTORS, "node") for number in ("SIGKILL", "SIGSTOP")
]
ROUND = [*FAULTS, ("head", "SIGKILL")] + [("worker", "SIGKILL")] * 8  # The commonest in practice.
CLIENTS = 2  # Of each kind.
# A process thaws then, unless it has been replaced.
FREEZE_S = (0.5, 1, 2, 30)
# Ray's own watches are made quick, so that a run takes minutes.
QUICK = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "1500",
    "RAY_health_check_failure_threshold": "3",
    "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "0.5",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "3",
    "RAY_worker_niceness": "0",
}
ROUTERS = 3  # One on each node.
HEAD, PERCH = {"num_cpus": 0}, {"num_cpus": 2, "resources": {"perch": 4}}


def ask_with_sdk(request):
    texts, finishes = {}, {}
    for chunk in sdk.stream("tiny", **{"seed": 731, "max_tokens": 200, "ignore_eos": True} | request):
        [choice] = chunk.choices
        calls = "".join("".join(call.function.values()) for call in choice.delta.get("tool_calls", ()))
        texts[choice.index] = texts.get(choice.index, "") + (choice.delta.get("content") or "") + calls
        finishes[choice.index] = choice.finish_reason
    return texts, finishes


def replace_head(service, nodes, await_answers):
    service.replicas("tiny", 2)
    service.close_probe()  # It is a process of the head's.
    nodes.kill_head()
    await_answers()
    nodes.add(**HEAD)
    await_routers(service, nodes)


def await_routers(service, nodes):
    """Wait for a router on each node, and replace the nodes that Ray gives up on, as KubeRay would.

    Ray may do that after a frozen node has thawed, or to a sound one on a busy machine.
    """

    def has_all_routers():
        for node in nodes.find_dead():
            print("Replacing a dead node.", file=sys.stderr)
            if node == nodes.head:
                service.close_probe()
                nodes.kill_head()
            else:
                nodes.forget(node)
            nodes.add(**PERCH if nodes.head else HEAD)
        return service.status()["routers"] == ROUTERS

    eventually(has_all_routers, 120)


def strike(service, nodes, kind, number, chance):
    replica = max(service.replicas("tiny", 2), key=lambda each: each["load"]["running"])
    pid = replica["workers"][0]["pid"] if kind in ("worker", "node") else replica["pid"]
    if kind in ACTORS:
        actors = service.status()["actors"].items()
        pid = chance.choice([int(pid) for pid, name in actors if ACTORS[kind] in name and int(pid)])
    node = replica["workers"][0]["node"]

    def send(number):
        with suppress(ProcessLookupError):
            nodes.signal(node, number) if kind == "node" else os.kill(pid, number)

    send(number)
    if number == signal.SIGSTOP:
        thaw = time.monotonic() + chance.choice(FREEZE_S)
        eventually(
            lambda: (
                time.monotonic() > thaw
                or not is_running(pid)
                or (kind == "node" and not nodes.is_alive(node))
            )
        )
        send(signal.SIGCONT)
        time.sleep(0.5)
    if kind == "node" and number == signal.SIGKILL:
        nodes.forget(node)
        nodes.add(**PERCH)
    else:
        time.sleep(0.5)
    await_routers(service, nodes)


def soak(service, nodes, faults=200, seed=0):
    client, chance = service.client(), random.Random(seed)
    expected = [stream(client, **request)[:2] for request in REQUESTS]

    def load(ask):
        return SteadyLoad(
            lambda at: ask(REQUESTS[at % len(REQUESTS)]) == expected[at % len(REQUESTS)], clients=CLIENTS
        )

    def snapshot():
        service.replicas("tiny", 2)
        status = service.status()
        return sum("Proxy" not in name for name in status["actors"].values()), status["placement_groups"]

    def await_answers():
        """Wait for more answers than can have been under way."""
        served = len(own.answers) + CLIENTS
        eventually(lambda: len(own.answers) > served, 180)

    before, struck, waits, errors = snapshot(), Counter(), {}, Counter()
    order = (fault for _ in count() for fault in chance.sample(ROUND, len(ROUND)))
    with load(ask_with_sdk) as own, load(lambda request: stream(client, **request)[:2]) as other:
        for kind, name in islice(order, faults):
            began = time.monotonic()
            if kind == "head":
                replace_head(service, nodes, await_answers)
            else:
                strike(service, nodes, kind, signal.Signals[name], chance)
            await_answers()
            struck[fault := f"{kind} {name}"] += 1
            waits[fault] = max(waits.get(fault, 0), round(time.monotonic() - began, 1))
            errors.update(
                f"{fault}: {error}".replace(service.url, "")[:110] for error in own.errors[errors.total() :]
            )
            counters = (
                len(own.answers + other.answers),
                (own.answers + other.answers).count(False),
                len(own.errors),
            )
            print(
                struck.total(),
                fault,
                round(time.monotonic() - began, 1),
                *counters,
                file=sys.stderr,
                flush=True,
            )

    def is_as_before():
        await_routers(service, nodes)
        return snapshot() == before

    with suppress(AssertionError):
        eventually(is_as_before)
    after = snapshot()
    return {
        "faults": struck,
        "longest_recovery_s": waits,
        "answers": len(own.answers + other.answers),
        "wrong_or_short": (own.answers + other.answers).count(False),
        "errors_of_aviary_sdk": errors,
        "errors_of_openai_sdk": Counter(type(error).__name__ for error in other.errors),
        "actors_and_placement_groups": {"before": before, "after": after},
        "left_over": after != before,
    }


def main():
    os.environ |= QUICK
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    nodes = Nodes(has_redis=True)
    # All nodes' proxies share the service's port, so the system stands in for a load balancer.
    del nodes.env["SERVE_SOCKET_REUSE_PORT_ENABLED"], nodes.env["RAY_SERVE_WORKER_PROXY_HTTP_PORT"]
    with tempfile.TemporaryDirectory() as folder, nodes:
        deployment = {"autoscaling_config": {"min_replicas": 2}, "health_check_timeout_s": 3}
        model = model_file(
            make_tiny(Path(folder) / "tiny"),
            scaling={"resources_per_worker": {"perch": 1}, "num_cpus_per_worker": 0.5},
            deployment=deployment | {"ray_actor_options": {"resources": {"perch": 1}}},
            runtime_env=with_faults(),
        )
        for resources in (HEAD, PERCH, PERCH):
            nodes.add(**resources)
        with Service(Path(folder), nodes.env | {"RAY_ADDRESS": nodes.address}, nodes.address) as service:
            flags = ["--no-blocking", "--routers", str(ROUTERS), "--state", f"{folder}/state"]
            os.environ["AVIARY_URL"] = service.start(model, flags=flags).url
            report = soak(service, nodes, *map(int, sys.argv[1:]))
    print(json.dumps(report))
    sys.exit(bool(report["wrong_or_short"] or report["left_over"]))


if __name__ == "__main__":
    main()
