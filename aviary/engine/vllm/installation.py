"""Finds the `vllm` command, and its version."""

import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

from aviary.errors import SetupError

TESTED_VERSION = "0.32.0"  # The tested range is this version's patch releases.
TESTED_RANGE = TESTED_VERSION.rpartition(".")[0] + ".x"
INSTALL_COMMAND = f"uv tool install vllm=={TESTED_VERSION}"
_VERSION_TIMEOUT_S = 300
_VERSION = re.compile(r"^\d+\.\d+\S*$", re.MULTILINE)


class VllmMissing(SetupError):
    """This machine has no `vllm` command."""


class Installation(NamedTuple):
    command: str
    version: str

    @property
    def is_tested(self) -> bool:
        """Whether this version of vLLM is in the range that Aviary has been tested with."""
        return self.version.startswith(TESTED_RANGE.removesuffix("x"))


def find_command() -> str:
    """Return the path that AVIARY_VLLM gives, or else the `vllm` on PATH. Raise VllmMissing if none."""
    named = os.environ.get("AVIARY_VLLM")
    if found := shutil.which(Path(named or "vllm").expanduser()):
        return str(Path(found).absolute())
    if named:
        raise VllmMissing(f"AVIARY_VLLM is {named!r}, which is not a program. Give the path of `vllm`.")
    raise VllmMissing(f"vLLM is not installed. Run `{INSTALL_COMMAND}`, or set AVIARY_VLLM to its command.")


def find_vllm() -> Installation:
    """Locate the `vllm` command, and read its version."""
    script = Path(command := find_command()).resolve()
    # Its environment's records tell at once what `vllm --version` takes ten seconds to print.
    records = list(script.parent.parent.glob("lib/python3*/*-packages/vllm-*.dist-info"))
    if len(records) == 1:
        return Installation(command, records[0].stem.removeprefix("vllm-"))
    return Installation(command, _ask_version(command, script.stat().st_mtime_ns))


@cache
def _ask_version(command: str, _modified: int) -> str:
    """Run `vllm --version`, and return the version. `_modified` makes the cache miss after an upgrade."""
    try:
        ended = subprocess.run(
            [command, "--version"],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_VERSION_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SetupError(f"`{command} --version` failed: {error}") from None
    if versions := _VERSION.findall(ended.stdout):
        return str(versions[-1])
    reason = (ended.stderr.strip() or "It printed no version.").splitlines()[-1]
    raise SetupError(f"`{command} --version` failed: {reason}")
