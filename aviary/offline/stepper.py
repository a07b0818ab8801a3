"""What `LLM` asks of a model, wherever it runs."""

from typing import Protocol

from aviary.engine.request import Delta, Job, Prepared, Request
from aviary.workers.messages import JobKey


class Stepper(Protocol):
    """Used from one thread at a time."""

    def prepare(self, request: Request) -> Prepared: ...

    def submit(self, ticket: str, jobs: tuple[Job, ...]) -> None: ...

    def cancel(self, ticket: str, jobs: int) -> None: ...

    def step(self) -> list[tuple[JobKey, Delta]]: ...

    def close(self) -> None: ...
