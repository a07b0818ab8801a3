"""The requests that one `LLM` has in its engine."""

from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count, islice

from aviary.engine.request import Delta, Prepared, Request
from aviary.offline.stepper import Stepper
from aviary.workers.messages import JobKey


class Session:
    """The engine has its own thread. Ctrl-C must not stop a step halfway, with its KV blocks unwritten."""

    def __init__(self, load: Callable[[], Stepper], *, interruptible: bool) -> None:
        self._thread = ThreadPoolExecutor(1, "aviary")
        self._stepper = load() if interruptible else self._thread.submit(load).result()
        self._tickets = map(str, count())
        self._sizes: dict[str, int] = {}
        self._stepping: Future[list[tuple[JobKey, Delta]]] | None = None
        self._unread: defaultdict[str, dict[int, Delta]] = defaultdict(dict)

    def prepare(self, request: Request) -> Prepared:
        return self._thread.submit(self._stepper.prepare, request).result()

    def submit(self, prepared: Prepared) -> str:
        ticket = next(self._tickets)
        self._sizes[ticket] = len(prepared.jobs)
        try:
            self._thread.submit(self._stepper.submit, ticket, prepared.jobs).result()
        except BaseException:
            self.cancel(ticket)
            raise
        return ticket

    def cancel(self, ticket: str) -> None:
        self._thread.submit(self._stepper.cancel, ticket, self._sizes[ticket])
        self.forget(ticket)

    def forget(self, ticket: str) -> None:
        del self._sizes[ticket]
        self._unread.pop(ticket, None)

    def step(self, is_wanted: Callable[[str], bool]) -> list[tuple[JobKey, Delta]]:
        """Return the news of the wanted tickets. That of the others is kept for them."""
        self._stepping = self._stepping or self._thread.submit(self._stepper.step)
        self._stepping.exception()  # If this wait is interrupted, the next call takes it up.
        stepped, self._stepping = self._stepping, None
        for (ticket, index), delta in stepped.result():
            if ticket in self._sizes:
                self._unread[ticket].setdefault(index, Delta()).extend(delta)
        tickets = list(filter(is_wanted, self._unread))
        return [((ticket, i), delta) for ticket in tickets for i, delta in self._unread.pop(ticket).items()]

    def run(
        self, requests: Sequence[Prepared], window: int, on_step: Callable[[int], None]
    ) -> Generator[tuple[int, list[Delta]], None, None]:
        """Yield each request's position and whole deltas as it ends. `on_step` gets the new tokens' count."""
        waiting = enumerate(requests)
        running: dict[str, tuple[int, list[Delta]]] = {}
        try:
            while True:
                for position, prepared in islice(waiting, window - len(running)):
                    running[self.submit(prepared)] = position, [Delta() for _ in prepared.jobs]
                if not running:
                    return
                news = self.step(running.__contains__)
                on_step(sum(len(delta.tokens) for _, delta in news))
                for (ticket, index), delta in news:
                    wholes = running[ticket][1]
                    wholes[index].extend(delta)
                    if delta.is_last and all(whole.is_last for whole in wholes):
                        ended = running.pop(ticket)
                        self.forget(ticket)
                        yield ended
        finally:
            for ticket in running:
                self.cancel(ticket)

    def close(self) -> None:
        self._thread.shutdown()
        self._stepping = None
        self._stepper.close()
