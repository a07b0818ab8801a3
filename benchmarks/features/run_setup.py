"""A run's settings, and where its peers are installed."""

from dataclasses import dataclass
from pathlib import Path

from aviary.machine import usable_cores

CORES = usable_cores()


class Unavailable(Exception):
    """A contender cannot take part. The message says why, and goes into the table."""


@dataclass(frozen=True)
class Setup:
    peers: Path
    folder: Path
    seconds: float
    is_quick: bool

    def peer_file(self, name):
        """Return a path in the peers' folder, or raise Unavailable if nothing is there."""
        if not (path := self.peers / name).exists():
            raise Unavailable(f"not installed ({name})")
        return path
