"""One worker's engine in this process, with no Ray."""

from aviary.cluster.environment import overridden
from aviary.config.schema import ModelConfig
from aviary.engine.devices import count_threads, return_memory
from aviary.engine.inputs.processor import InputProcessor
from aviary.engine.loading import load_engine
from aviary.engine.request import Delta, Job, Prepared, Request
from aviary.errors import SetupError
from aviary.weights.fetch import fetch
from aviary.workers.messages import JobKey


class LocalStepper:
    def __init__(self, config: ModelConfig) -> None:
        environment = config.engine_config.runtime_env
        if needs_ray := sorted(environment.keys() - {"env_vars"}):
            raise SetupError(
                f"engine_config.runtime_env.{needs_ray[0]} needs a Ray worker, and one worker runs without. "
                "Remove it, and install what it names here."
            )
        threads = count_threads(config)
        with overridden(environment.get("env_vars", {})):
            folder = fetch(config.engine_config, weights=True)
            self._intake = InputProcessor(config, folder)
            self._engine = load_engine(config, folder, self._intake.tokenizer.vocabulary, threads=threads)

    def prepare(self, request: Request) -> Prepared:
        return self._intake.prepare(request, self._engine.limits)

    def submit(self, ticket: str, jobs: tuple[Job, ...]) -> None:
        for index, prepared in enumerate([self._engine.prepare(job) for job in jobs]):
            self._engine.add((ticket, index), prepared)

    def cancel(self, ticket: str, jobs: int) -> None:
        for index in range(jobs):
            self._engine.abort((ticket, index))

    def step(self) -> list[tuple[JobKey, Delta]]:
        return self._engine.step()

    def close(self) -> None:
        del self._engine, self._intake
        return_memory()
