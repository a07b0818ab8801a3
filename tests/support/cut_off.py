"""Runs other people's programs beside a service, in a network namespace that has only loopback."""

import os
import shutil
import subprocess

import pytest

_ALONE = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def start_cut_off(service, *models):
    if not shutil.which("unshare") or subprocess.run([*_ALONE, "true"], capture_output=True).returncode:
        pytest.skip("needs `ip`, and permission to make a network namespace")
    return service.start(*models, flags=["--embedded"], wrapper=_ALONE)


def run_beside(service, home, command, variables=None, *, may_fail=False, timeout_s=240):
    """Return what a command prints. It has `home` for its folder, and none of our variables."""
    if not shutil.which(command[0]):
        pytest.skip(f"needs `{command[0]}` on the PATH")
    ended = subprocess.run(
        ["nsenter", f"--net=/proc/{service.process.pid}/ns/net", *command],
        env={"PATH": os.environ["PATH"], "HOME": str(home)} | (variables or {}),
        cwd=home,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout_s,
    )
    assert ended.returncode == 0 or (may_fail and ended.stdout), ended.stdout + ended.stderr + service.output
    return ended.stdout
