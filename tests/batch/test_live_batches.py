"""/v1/batches on a real service."""

from contextlib import suppress

import psutil
import pytest

from tests.support.batches import (
    check_flawed_rows,
    download,
    flawed_rows,
    jsonl,
    saved_records,
    submit,
    text_of,
    wait_for,
)
from tests.support.engines import model_file
from tests.support.service import Service, eventually, is_running, with_faults


@pytest.mark.slow
def test_a_batch_yields_to_live_requests_and_outlives_a_killed_service(tmp_path, tiny):
    hurry, state = tmp_path / "hurry", tmp_path / "state"
    no_queue = {"max_ongoing_requests": 4, "max_queued_requests": 0}
    model = model_file(tiny, runtime_env=with_faults(0.02, hurry), deployment=no_queue)
    with Service(tmp_path) as service:
        client = service.start(model, flags=["--state", str(state)]).client()
        batch = submit(client, jsonl(flawed_rows()))
        eventually(lambda: client.batches.retrieve(batch.id).request_counts.completed)
        live = service.api("tiny").text("Bird 60", n=4, max_tokens=40, seed=60, ignore_eos=True)
        eventually(lambda: client.batches.retrieve(batch.id).request_counts.completed >= 25)
        processes = service.processes()
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        eventually(lambda: not any(is_running(process.pid) for process in processes))
        saved = saved_records(state / f"batches-v1/work/{batch.id}/parts")
        assert 25 <= len(saved) < 60

        hurry.touch()
        service.start(model, flags=["--state", str(state), "--routers", "2"])
        batch = wait_for(client, batch)
        results = download(client, batch.output_file_id)
        records = results + download(client, batch.error_file_id)
    check_flawed_rows(records)
    assert all(record in records for record in saved)  # A row that was redone would have new ids.
    assert text_of(results[-1]) == live
