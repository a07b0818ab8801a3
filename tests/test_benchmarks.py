"""CI runs no benchmark, so this keeps them from falling behind the code that they import."""

import ast
import pkgutil

import pytest

from tests.support.paths import ROOT


@pytest.mark.parametrize("path", sorted((ROOT / "benchmarks").rglob("*.py")), ids=lambda path: path.stem)
def test_a_benchmarks_imports_exist(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(("aviary", "tests")):
            for imported in node.names:
                pkgutil.resolve_name(f"{node.module}.{imported.name}")  # Raises if it does not.
