"""Three nodes with a real Redis, whose head is killed and replaced."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import psutil
import pytest

from tests.service.conftest import new_key, ok
from tests.support.engines import model_file
from tests.support.nodes import Nodes
from tests.support.service import Service, eventually, with_faults
from tests.support.streams import LONG, SLOW_STEP_S, SteadyLoad, stream
from tests.support.wire import Api

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("redis-server"), reason="needs Redis")]

HEAD, PERCH = {"num_cpus": 0}, {"num_cpus": 2, "resources": {"perch": 4}}
ASK = {"max_tokens": 4, "seed": 5, "ignore_eos": True}
QUICK = {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "1000"}


def proxy_url(nodes, node):
    """Here each node's proxy has a port of its own."""
    for process in nodes.processes(node):
        with suppress(psutil.Error):
            listening = process.net_connections() if "ProxyActor" in " ".join(process.cmdline()) else ()
            for port in (each.laddr.port for each in listening if each.status == "LISTEN"):
                with suppress(Exception):
                    Api(url := f"http://127.0.0.1:{port}").get("/v1/health_check")
                    return url
    return None


@pytest.mark.timeout(900)
def test_answers_go_on_without_the_head_and_managing_works_once_it_is_back(tmp_path, tiny):
    hurry = tmp_path / "hurry"
    model = model_file(
        tiny,
        scaling={"resources_per_worker": {"perch": 1}, "num_cpus_per_worker": 0.5},
        deployment={
            "autoscaling_config": {"min_replicas": 2},
            "ray_actor_options": {"resources": {"perch": 1}},
        },
        runtime_env=with_faults(SLOW_STEP_S, hurry),
    )
    nodes = Nodes(has_redis=True)
    nodes.env |= QUICK | {"XDG_DATA_HOME": str(tmp_path / "head")}
    with nodes:
        nodes.add(**HEAD)
        others = [nodes.add(**PERCH, env_vars={"XDG_DATA_HOME": str(tmp_path / name)}) for name in "ab"]
        env = nodes.env | {"RAY_ADDRESS": nodes.address, "AVIARY_ADMIN_KEY": "admin"}
        with Service(tmp_path, env, nodes.address) as service:
            flags = ["--no-blocking", "--routers=3", f"--port={service.port}"]
            refusal = service.command("run", *flags, "--router-nodes=any", status=1)
            assert "does not see the head's state" in refusal
            assert not (tmp_path / "a").exists()

            service.start(model, flags=[*flags, "--state", str(tmp_path / "state")])
            key = new_key(service, "steady", tokens_per_month=10**9, requests_per_minute=10**6)
            unused = new_key(service, "unused", tokens_per_month=600)
            urls = [eventually(lambda node=node: proxy_url(nodes, node)) for node in others]
            apis = [Api(url, "tiny", key) for url in urls]
            clients = [openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0) for url in urls]
            workers, expected = service.replicas("tiny", 2), apis[0].text([11, 12], **ASK)
            service.close_probe()

            def await_more(load):
                served = len(load.answers)
                eventually(lambda: len(load.answers) > served + 20)

            begun = threading.Semaphore(0)
            with (
                SteadyLoad(lambda at: apis[at % 2].text([11, 12], **ASK)) as load,
                ThreadPoolExecutor() as pool,
            ):
                try:
                    streams = [
                        pool.submit(stream, client, max_tokens=LONG, disturb=begun.release)
                        for client in clients
                    ]
                    assert all(begun.acquire(timeout=60) for _ in streams)
                    await_more(load)
                    nodes.kill_head()
                    await_more(load)

                    # No router has seen this key. Each may spend a third of its budget.
                    late = Api(urls[0], "tiny", unused)
                    statuses = [
                        late.send("/v1/completions", prompt=[11] * 96, **ASK).status_code for _ in "1234"
                    ]
                    assert statuses == [200, 200, 503, 503]
                    assert Api(urls[1], key="admin").http.get("/admin/v1/status").status_code == 503
                    upload = clients[0].files.create(file=("a.txt", b"owl"), purpose="user_data")
                    assert clients[1].files.content(upload.id).content == b"owl"
                    assert not any(each.done() for each in streams)

                    nodes.add(**HEAD)
                    eventually(lambda: service.status()["routers"] == 3, 120)
                finally:
                    hurry.touch()
                answers = [each.result() for each in streams]
            assert (load.errors, set(load.answers)) == ([], {expected})
            assert all(each.same_answer(stream(clients[0], max_tokens=LONG)) for each in answers)

            def pids(replicas):
                return {each["workers"][0]["pid"] for each in replicas}

            assert pids(service.replicas("tiny", 2)) == pids(workers)
            assert late.get("/v1/usage")["tokens_this_month"] == 200
            ok(Api(urls[1], key="admin").http.delete("/admin/v1/keys/unused"))
            late.complete("owl", 401)
            assert "rolled over" in service.apply(model, flags=["--force"])
            assert eventually(lambda: proxy_url(nodes, nodes.head)) == service.url
            assert service.api("tiny", key).text([11, 12], **ASK) == expected
