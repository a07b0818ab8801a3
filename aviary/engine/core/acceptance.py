"""How well speculation has gone for one job."""


class AcceptanceRate:
    """A running estimate of the chance that a draft token is accepted, if those before it were."""

    _DECAY = 0.93
    _RECOVERY = 0.03  # How fast the estimate rises in steps with no draft.

    def __init__(self) -> None:
        self._hits, self._tries = 2.0, 3.0

    @property
    def value(self) -> float:
        """The estimated chance of acceptance, from 0 to 1."""
        return self._hits / self._tries

    def record(self, hit: bool) -> None:
        """Update the estimate with whether one draft token was accepted."""
        self._hits, self._tries = self._hits * self._DECAY + hit, self._tries * self._DECAY + 1

    def recover(self) -> None:
        """Raise the estimate a little in a step with no draft, so that drafting is tried again."""
        self._hits, self._tries = self._hits + self._RECOVERY, self._tries + self._RECOVERY
