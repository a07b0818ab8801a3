"""`aviary batch` with its real files, and an echo in place of its cluster."""

from types import SimpleNamespace

from aviary.batch import job, plan
from aviary.cluster.version import ModelVersion
from aviary.rows.results import finish
from tests.support.batches import jsonl, parse

PROMPTS = [f"Bird {111**number}" for number in range(6)]


class LocalJob:
    """Answers each prompt with itself, and saves two rows in each part."""

    def __init__(self, folder, model, monkeypatch):
        self.output, self.resume = folder / "out.jsonl", folder / ".out.jsonl.resume"
        self.notes, self.answered, self.before_row = [], [], lambda position: None
        self._files = {"model": str(model), "input": str(folder / "in.jsonl"), "output": str(self.output)}
        (folder / "in.jsonl").write_bytes(jsonl({"prompt": prompt} for prompt in PROMPTS))
        monkeypatch.setenv("AVIARY_CACHE", str(folder / "cache"))
        monkeypatch.setattr(job, "JobCluster", lambda *_: SimpleNamespace(capacity=None))
        monkeypatch.setattr(
            plan, "plan_version", lambda model, *_: ModelVersion(config=model, footprint=None)
        )
        monkeypatch.setattr(job, "_generate", self._generate)

    def run(self, seed=0, **flags):
        self.notes, self.answered = [], []
        watcher = SimpleNamespace(note=self.notes.append, show=lambda _: None)
        job.run_job(job.BatchJob(**self._files, parameters={"seed": seed}, **flags), watcher)

    def run_until(self, position, **flags):
        def interrupt(at):
            if at == position:
                raise InterruptedError

        self.before_row = interrupt
        try:
            self.run(**flags)
        except InterruptedError:
            self.before_row = lambda position: None
        else:
            raise AssertionError("The job was not interrupted.")

    def texts(self):
        return [record["generated_text"] for record in parse(self.output.read_text())]

    def _generate(self, source, cluster, version, count, layout, tally):
        for row in layout.rows(source.entries()):
            if row.position not in tally.journal:
                self.before_row(row.position)
                self.answered.append(row.position)
                choices = [{"text": row.body["prompt"], "finish_reason": "stop"}]
                tally.journal.add(
                    finish(row, {"choices": choices, "usage": {"prompt_tokens": 1}}, layout.record)
                )
                if row.position % 2:
                    tally.journal.save()
        tally.journal.save()
