"""How well speculation has gone for one job."""


class AcceptanceRate:
    """A running estimate of the chance that a draft token is accepted, if those before it were."""

    _MEMORY = 0.93
    _RETURN = 0.03  # While nothing is drafted, hope returns at this pace, so that drafting is tried again.

    def __init__(self) -> None:
        self._hits, self._tries = 2.0, 3.0

    @property
    def value(self) -> float:
        return self._hits / self._tries

    def record(self, hit: bool) -> None:
        self._hits, self._tries = self._hits * self._MEMORY + hit, self._tries * self._MEMORY + 1

    def rest(self) -> None:
        self._hits, self._tries = self._hits + self._RETURN, self._tries + self._RETURN
