"""Ends what is left of a private Ray cluster when its owner is gone, even after `kill -9`."""

import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from aviary.cluster.records import forget_record


def start_reaper(folder: Path, owner: int) -> subprocess.Popen[bytes]:
    """Start a watchdog that cleans up a local Ray cluster once this process exits, even by `kill -9`.

    It kills the cluster's processes, and deletes `folder` and the service record of the pid `owner`. It acts
    when its standard input closes, so keep the returned object.
    """
    cleanup = [sys.executable, "-P", "-m", __name__, str(folder), str(owner)]
    return subprocess.Popen(
        ["/bin/sh", "-c", 'read -r _; exec "$@"', "aviary-reaper", *cleanup],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,  # A signal to the owner's process group must not end it.
    )


def cluster_processes(folder: Path) -> list[psutil.Process]:
    """Return the processes, orphans included, of the local Ray cluster whose temporary folder this is."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if _belongs_to(process, folder):
                found += [process, *process.children(recursive=True)]
    return found


def remove_cluster(folder: Path, processes: list[psutil.Process]) -> None:
    """Kill a private cluster's processes, and delete its folder."""
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=1)
    shutil.rmtree(folder, ignore_errors=True)


def _belongs_to(process: psutil.Process, folder: Path) -> bool:
    """Return whether a process is part of the Ray cluster that has this folder.

    Ray's daemons name the folder in their options. Its workers rename themselves, but log there.
    """
    command = process.cmdline()
    if "".join(command[:1]).startswith("ray::"):
        return any(folder in Path(each.path).parents for each in process.open_files())
    is_rays = any("/ray/" in argument for argument in command[:3])
    return is_rays and any(argument.startswith("--") and f"={folder}/" in argument for argument in command)


if __name__ == "__main__":
    remove_cluster(Path(sys.argv[1]), cluster_processes(Path(sys.argv[1])))
    forget_record(int(sys.argv[2]))
