import re
import shlex
import subprocess
import sys

import pytest
import typer.main
import yaml

from aviary.cli.main import app
from aviary.config.loader import load_models
from tests.deploy.generate import PAGES_FROM_CODE
from tests.support.markdown import steps
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_site_builds_in_strict_mode(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "max_total_tokens" in (tmp_path / "search/search_index.json").read_text()


def test_the_pages_model_files_are_valid():
    pattern = re.compile(r"^```yaml\n((?:#.*\n)?engine_config:(?s:.*?))^```", re.MULTILINE)
    texts = [text for page in PAGES for text in pattern.findall(page.read_text())]
    assert len(texts) >= 5
    for text in texts:
        assert load_models([yaml.safe_load(re.sub(r"\./\w+", "acme/folder", text))])


def test_the_gpu_guides_commands_parse():
    commands = typer.main.get_command(app).commands
    lines = [line for line in steps(ROOT / "docs/guides/gpu-server.md") if line.startswith("aviary ")]
    assert len(lines) >= 5
    for line in lines:
        _, name, *arguments = shlex.split(line)
        context = commands[name].make_context(name, arguments)
        assert not context.params.get("words"), f"{line} has a flag that is not Aviary's own"


def test_troubleshooting_quotes_real_messages():
    source = "".join(path.read_text() for path in (ROOT / "aviary").rglob("*.py"))
    page = (ROOT / "docs/troubleshooting.md").read_text().partition("## Docker")[0]
    quotes = re.findall(r"^\| `([^`]+)` \|", page, re.MULTILINE)
    assert quotes and [quote for quote in quotes if quote not in source] == []


@pytest.mark.parametrize("name", PAGES_FROM_CODE)
def test_the_generated_pages_are_current(name):
    assert (ROOT / name).read_text() == PAGES_FROM_CODE[name](), "run `make generated`"
