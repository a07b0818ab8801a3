"""Importing this makes a process's later imports quicker. A private cluster's Ray workers do so first."""

import gc
import sys
import threading

_STARTING_S = 30
_STARTING_THRESHOLD = 50_000
_SERVE_UTILS = "ray.serve._private.utils"


class _NoPandasForServe:
    """An import hook that hides pandas from Serve, which wants it only to write DataFrames as JSON."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        """Make pandas look missing while Serve's utils module is trying to import it."""
        if name == "pandas" and _SERVE_UTILS in sys.modules and not hasattr(sys.modules[_SERVE_UTILS], "pd"):
            raise ModuleNotFoundError(name)


def _collect_seldom_while_starting() -> None:
    """Raise the garbage collector's threshold, and start a timer that restores it after start-up.

    Imports leave little garbage, and looking for it takes a quarter of their time.
    """
    restoring = threading.Timer(_STARTING_S, gc.set_threshold, gc.get_threshold())
    restoring.daemon = True
    restoring.start()
    gc.set_threshold(_STARTING_THRESHOLD)


sys.meta_path.insert(0, _NoPandasForServe)
_collect_seldom_while_starting()
