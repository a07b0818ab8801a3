"""Ends the processes of a vLLM whose worker is gone. It runs in their process group."""

import os
import shutil
import sys
from contextlib import suppress

import psutil

_TRACKER_S = 2


def _end_group(folder: str) -> None:
    """Kill the rest of this process group, with their children, and delete vLLM's `folder`."""
    members, own = set(), {os.getpid(), os.getppid()}
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.pid not in own and os.getpgid(process.pid) == os.getpgrp():
                members |= {process, *process.children(recursive=True)}
    trackers = []
    for process in members:
        with suppress(psutil.Error):
            # Spare the resource tracker: it frees the others' shared memory once they are dead.
            if "multiprocessing.resource_tracker" in " ".join(process.cmdline()):
                trackers.append(process)
            else:
                process.kill()
    shutil.rmtree(folder, ignore_errors=True)
    psutil.wait_procs(trackers, _TRACKER_S)


if __name__ == "__main__":
    _end_group(sys.argv[1])
