"""A conversation returns to the replica that has its prefix, and different ones spread out."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from aviary.api.affinity import affinity_of
from aviary.deployers.ray.router.balancing import Balancer
from aviary.engine.request import Conversation, Request
from tests.support.engines import model_file
from tests.support.service import Service
from tests.support.wire import user

SYSTEM = {"role": "system", "content": "You are a helpful owl. " * 15}
REPLICAS = ("a", "b")


def affinity(*texts, session=""):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return affinity_of(Request(prompts=(Conversation(messages=(SYSTEM, *turns)),), session=session))


def test_a_conversation_stays_where_load_first_sent_it_unless_that_replica_is_swamped():
    balancer, loads = Balancer(), Counter()
    homes = {}
    for number in range(16):
        homes[number] = balancer.choose(REPLICAS, loads, affinity(f"Bird {number}"))
        loads[homes[number]] += 1
    assert min(loads.values()) >= 7
    for number, home in homes.items():
        assert balancer.choose(REPLICAS, {home: 12}, affinity(f"Bird {number}", "Yes.", "More")) == home
    assert balancer.choose(REPLICAS, {homes[0]: 40}, affinity("Bird 0", "Yes.", "More")) != homes[0]


def test_prompt_cache_key_is_the_hint():
    assert (
        affinity("One", session="s").key
        == affinity("Two", session="s").key
        != affinity("Two", session="t").key
    )


@pytest.mark.slow
def test_sixteen_conversations_use_both_replicas_and_hit_the_cache(tmp_path, tiny):
    def converse(number):
        turns, earlier, hits = [SYSTEM], [0], []
        for turn in range(10):
            turns += user(f"Bird {number}, question {turn}.")
            answer = api.chat(turns, max_tokens=8, seed=turn)
            turns.append(answer["choices"][0]["message"])
            hits.append(min(answer["usage"]["prompt_tokens_details"]["cached_tokens"], earlier[-1]))
            earlier.append(answer["usage"]["prompt_tokens"])
        return sum(hits), sum(earlier[:-1])

    model = model_file(tiny, deployment={"autoscaling_config": {"min_replicas": 2}})
    with Service(tmp_path).start(model, flags=["--routers", "2"]) as service, ThreadPoolExecutor(16) as pool:
        api, workers = (
            service.api("tiny"),
            [each["workers"][0]["pid"] for each in service.replicas("tiny", 2)],
        )
        before = [psutil.Process(pid).cpu_times().user for pid in workers]
        hits, earlier = map(sum, zip(*pool.map(converse, range(16)), strict=True))
        spent = [
            psutil.Process(pid).cpu_times().user - start for pid, start in zip(workers, before, strict=True)
        ]
        assert hits >= 0.9 * earlier and min(spent) > 0.15 * sum(spent)
        # Either router finds what the other has held.
        first = api.post("/v1/responses", input="Hi", max_output_tokens=2)
        assert all(api.get(f"/v1/responses/{first['id']}") == first for _ in range(10))
