"""The workflows, and the version that they release."""

import re
import shutil
import subprocess
import tomllib

import pytest

from tests.support.paths import ROOT


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_actionlint_accepts_the_workflows():
    workflows = sorted((ROOT / ".github/workflows").iterdir())
    result = subprocess.run(["actionlint", *workflows], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert workflows and result.returncode == 0, result.stdout + result.stderr


def test_the_changelog_begins_with_the_packages_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == version
