"""CI runs no benchmark, so this keeps them from falling behind the code that they import."""

import ast
import pkgutil

import pytest

from benchmarks.features.contest import AVIARY, HTTP, LLM, Contender, Entry, absent, make_rows
from tests.support.paths import ROOT


@pytest.mark.parametrize("path", sorted((ROOT / "benchmarks").rglob("*.py")), ids=lambda path: path.stem)
def test_a_benchmarks_imports_exist(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(
            ("aviary", "tests", "benchmarks.features")
        ):
            for imported in node.names:
                pkgutil.resolve_name(f"{node.module}.{imported.name}")  # Raises if it does not.


def test_a_ratio_is_to_the_fastest_peer_that_did_the_same_work():
    def entry(name, interface, seconds, tokens):
        return Entry(Contender(name, (interface,), None), [seconds], [{"tokens": tokens}])

    (missing := Entry(absent("Lark", (LLM,), OSError("not installed")))).take_turn(None)
    ours = [entry(AVIARY, HTTP, 2, 100), entry(AVIARY, LLM, 1, 100)]
    peers = [entry("Owl", HTTP, 5, 100), entry("Wren", HTTP, 3, 100), entry("Jay", HTTP, 1, 90), missing]
    assert [row.cells()[3:] for row in make_rows("n", "small", ours + peers)] == [
        ("2.00 s", "Wren", "3.00 s", "1.50", "Jay: 90 tokens, against Aviary's 100; Owl: 5.00 s"),
        ("1.00 s", "", "", "", "Lark: not installed"),
    ]
