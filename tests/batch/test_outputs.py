"""What `aviary batch` does with an output file that exists."""

import pytest

from aviary.errors import SetupError
from aviary.storage.store import FolderStore
from tests.batch.local_jobs import PROMPTS, LocalJob


@pytest.fixture
def job(tmp_path, tiny, monkeypatch):
    return LocalJob(tmp_path, tiny, monkeypatch)


def check_refused(job, **flags):
    before = job.output.read_bytes()
    with pytest.raises(SetupError, match=r"out\.jsonl exists.*--overwrite"):
        job.run(**flags)
    assert (job.output.read_bytes(), job.answered) == (before, [])


def test_a_file_that_no_job_wrote_is_replaced_only_when_asked(job):
    job.output.write_text("Somebody's results")
    check_refused(job)
    check_refused(job, restart=True)
    job.run_until(4, overwrite=True)
    assert job.output.read_text() == "Somebody's results"
    job.run(overwrite=True)
    assert (job.texts(), job.answered) == (PROMPTS, [4, 5])


def test_another_jobs_results_stay_until_a_restart(job):
    job.output.touch(0o600)  # As mktemp leaves it.
    job.run(seed=1)
    assert job.output.stat().st_mode & 0o777 == 0o600
    check_refused(job, seed=2)
    job.run(seed=1)
    assert job.answered == []
    job.run_until(2, seed=2, restart=True)
    job.run(seed=2)
    assert (job.texts(), job.answered) == (PROMPTS, [2, 3, 4, 5])


def test_a_file_that_appears_meanwhile_stays_and_so_do_the_rows(job):
    job.before_row = lambda _: job.output.write_text("Somebody's results")
    with pytest.raises(SetupError, match="exists"):
        job.run()
    job.output.rename(job.output.with_name("moved"))
    job.run()
    assert (job.texts(), job.answered) == (PROMPTS, [])


def test_a_job_that_is_killed_just_after_its_output_knows_it_as_its_own(job, monkeypatch):
    put = FolderStore.put

    def put_and_die(store, name, content):
        put(store, name, content)
        if name == "out.jsonl":
            raise InterruptedError

    monkeypatch.setattr(FolderStore, "put", put_and_die)
    job.run_until(None)
    monkeypatch.setattr(FolderStore, "put", put)
    job.run()
    assert (job.texts(), job.answered) == (PROMPTS, [])
