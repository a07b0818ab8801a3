"""Resuming, admission and the supervisor, over a transport that the test plays."""

import asyncio

import pytest

from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.engine.request import Request
from aviary.errors import Overloaded, SetupError, Unavailable, WeightsGone
from aviary.workers import supervisor
from aviary.workers.client import EngineClient
from aviary.workers.messages import Cancel, Failed, Submit, unfold
from aviary.workers.resuming import MAX_LOSSES, ClientRun, GaveUp
from aviary.workers.state import Room
from tests.support.engines import model_file
from tests.support.fake_workers import FakeWorkers, on_a_loop


def begin(workers, **request):
    return ClientRun(workers.client, Request(**{"prompts": ("owl",)} | request))


async def read(run):
    tokens = {}
    async for index, delta in run.deltas():
        tokens.setdefault(index, []).extend(delta.tokens)
    return tokens


@on_a_loop
async def test_only_unfinished_jobs_resume_and_from_their_tokens(tiny):
    workers = FakeWorkers(tiny)
    run, first = begin(workers, choices=2), await workers.next()
    submit = await first.next(Submit)
    first.emit(submit, 11, 12, finish="stop")
    first.emit(submit, 21, 22, index=1)
    first.close()
    second = await workers.next()
    again = await second.next(Submit)
    assert {index: job.generated for index, job in unfold(again.jobs).items()} == {1: (21, 22)}
    assert unfold(again.jobs)[1].sampling == unfold(submit.jobs)[1].sampling
    second.emit(again, 23, index=1, finish="length")
    assert await read(run) == {0: [11, 12], 1: [21, 22, 23]}
    assert (workers.client.report("", "").restarts, workers.states[-3:]) == (
        1,
        ["recovering"] * 2 + ["ready"],
    )


@pytest.mark.parametrize(
    ("ending", "attempts"), [("death", 3), ("exception", 2), ("death after a token", MAX_LOSSES)]
)
@on_a_loop
async def test_a_request_that_keeps_killing_workers_is_given_up(tiny, ending, attempts):
    workers = FakeWorkers(tiny)
    run = begin(workers)
    for _ in range(attempts):
        worker = await workers.next()
        submit = await worker.next(Submit)
        if "token" in ending:
            worker.emit(submit, 11)
        worker.say(Failed("raised")) if ending == "exception" else worker.close()
    with pytest.raises(GaveUp):
        await read(run)


@on_a_loop
async def test_suspects_run_one_at_a_time_so_that_the_innocent_is_served(tiny):
    workers = FakeWorkers(tiny)
    runs, worker = [begin(workers), begin(workers)], await workers.next()
    await asyncio.gather(*(run.accepted() for run in runs))
    worker.say(Failed("raised"))
    worker = await workers.next()
    await worker.next(Submit)
    await asyncio.sleep(0.05)
    assert not worker.has_heard_more()
    worker.say(Failed("raised"))
    worker = await workers.next()
    worker.emit(await worker.next(Submit), 11, finish="stop")
    outcomes = await asyncio.gather(*map(read, runs), return_exceptions=True)
    assert {0: [11]} in outcomes and any(isinstance(outcome, GaveUp) for outcome in outcomes)


@on_a_loop
async def test_an_answer_never_goes_on_with_other_weights(tiny):
    workers = FakeWorkers(tiny)
    run, worker = begin(workers), await workers.next()
    worker.emit(await worker.next(Submit), 11)
    workers.weights = "second"
    worker.close()
    with pytest.raises(WeightsGone):
        await read(run)


@on_a_loop
async def test_a_stream_waits_for_a_replacement_only_so_long_and_new_requests_get_the_cause(tiny):
    workers = FakeWorkers(tiny, worker_wait_timeout_s=1)
    worker = await workers.next()
    await (run := begin(workers)).accepted()
    workers.failure = "the disk is gone"
    worker.close()
    with pytest.raises(Unavailable, match="ready within 1 s"):
        await read(run)
    with pytest.raises(SetupError, match="the disk is gone"):
        await begin(workers).accepted()
    workers.failure = None
    await workers.next()
    await begin(workers).accepted()


@on_a_loop
async def test_closing_a_run_cancels_its_jobs(tiny):
    workers = FakeWorkers(tiny)
    run, worker = begin(workers), await workers.next()
    submit = await worker.next(Submit)
    run.close()
    assert await worker.next(Cancel) == Cancel(submit.ticket)
    assert workers.client.report("", "").requests == 0


@pytest.mark.parametrize("large", [{"prompts": ("owl",) * 320}, {"prompts": ("owl",) * 3, "choices": 128}])
@on_a_loop
async def test_one_large_request_does_not_use_up_the_queue(tiny, large):
    workers = FakeWorkers(tiny)
    await workers.next()
    await begin(workers, **large).accepted()
    await begin(workers).accepted()
    assert workers.client.report("", "").requests == 2


@on_a_loop
async def test_a_full_queue_refuses_its_flooder_but_not_another_key_a_batch_or_a_resumed_request(tiny):
    workers = FakeWorkers(tiny, max_ongoing_requests=1, max_queued_requests=1)
    worker = await workers.next()
    for _ in range(2):
        await begin(workers, tenant="flood").accepted()
    with pytest.raises(Overloaded):
        await begin(workers, tenant="flood").accepted()
    await begin(workers, tenant="polite").accepted()
    await begin(workers, tenant="flood", background=True).accepted()
    worker.close()
    worker = await workers.next()
    assert len({(await worker.next(Submit)).ticket for _ in range(4)}) == 4


@on_a_loop
async def test_workers_give_way_only_once_idle_and_come_back_for_a_request(tiny, monkeypatch):
    monkeypatch.setattr(supervisor, "_TURN_S", 0)
    workers = FakeWorkers(tiny)
    run, worker = begin(workers), await workers.next()
    submit = await worker.next(Submit)
    workers.client.park_or_wake(Room(keep=False))
    await asyncio.sleep(0.05)
    assert not worker.is_closed
    worker.emit(submit, 11, finish="stop")
    assert await read(run) == {0: [11]}
    await asyncio.sleep(0.05)
    assert (worker.is_closed, workers.states[-1]) == (True, "parked")
    await begin(workers).accepted()


@on_a_loop
async def test_a_crash_of_the_supervisor_fails_requests_with_its_cause(tiny):
    def no_launcher(_):
        raise RuntimeError("no launcher")

    client = EngineClient(ModelVersion(config=ModelConfig(**model_file(tiny)), footprint=None), no_launcher)
    with pytest.raises(SetupError, match="no launcher"):
        await client.wait_ready()


@pytest.mark.parametrize("turns", range(6))
@on_a_loop
async def test_a_request_that_arrives_as_the_workers_die_waits_for_the_next(tiny, turns):
    """The supervisor learns of a death some turns of the loop after the group does."""
    workers = FakeWorkers(tiny)
    (await workers.next()).close()
    for _ in range(turns):
        await asyncio.sleep(0)
    run, second = begin(workers), await workers.next()
    second.emit(await second.next(Submit), 11, finish="stop")
    assert await read(run) == {0: [11]}
