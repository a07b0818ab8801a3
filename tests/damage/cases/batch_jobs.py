"""What `aviary batch` keeps beside its output, and the output itself."""

import pytest

from aviary.errors import AviaryError
from tests.batch.local_jobs import PROMPTS, LocalJob
from tests.damage.damages import missing, snapshot


def _job(request):
    return LocalJob(*map(request.getfixturevalue, ("tmp_path", "tiny", "monkeypatch")))


def _part(damage, request):
    (job := _job(request)).run_until(4)
    damage(part := min((job.resume / "parts").iterdir()))
    job.run()
    assert job.texts() == PROMPTS
    assert {4, 5} < set(job.answered) <= {0, 1, 4, 5}
    assert damage is missing or any(part.name in note for note in job.notes)


def _unfinished_record(damage, request):
    (job := _job(request)).run_until(4)
    intact = (record := job.resume / "job.json").read_bytes()
    damage(record)
    before = snapshot(record)
    with pytest.raises(AviaryError, match=r"job\.json is (damaged|missing).*--restart"):
        job.run()
    assert snapshot(record) == before
    record.unlink(missing_ok=True)
    record.write_bytes(intact)
    job.run()
    assert (job.texts(), job.answered) == (PROMPTS, [4, 5])


def _finished_record(damage, request):
    (job := _job(request)).run()
    damage(job.resume / "job.json")
    with pytest.raises(AviaryError, match=r"out\.jsonl exists"):
        job.run()
    assert job.texts() == PROMPTS


def _output(damage, request):
    """A job never says that it has finished when its output is not as it left it."""
    (job := _job(request)).run()
    damage(job.output)
    if not (before := snapshot(job.output)):
        job.run()
        assert job.texts() == PROMPTS
        return
    with pytest.raises(AviaryError, match=r"out\.jsonl"):
        job.run()
    assert snapshot(job.output) == before


CASES = {
    ".NAME.resume parts": _part,
    ".NAME.resume job.json": _unfinished_record,
    ".NAME.resume job.json, finished": _finished_record,
    ".NAME.resume output": _output,
}
