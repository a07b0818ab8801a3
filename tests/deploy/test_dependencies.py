"""The tests' environment has more than a user's, so an import that works here proves little."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.paths import ROOT

BROUGHT_ALONG = {"pydantic_core", "yarl", "triton"}  # By pydantic, by aiohttp, and by torch's CUDA build.


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def test_the_source_imports_only_what_an_install_brings():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (lines for name, lines in project["optional-dependencies"].items() if name != "test")
    listed = sum(extras, project["dependencies"])
    declared = {canonicalize_name(Requirement(line).name) for line in listed}
    installed = {
        package
        for package, providers in packages_distributions().items()
        if declared & set(map(canonicalize_name, providers))
    }
    imported = {package for path in (ROOT / "aviary").rglob("*.py") for package in imported_packages(path)}
    assert imported - sys.stdlib_module_names - installed - BROUGHT_ALONG == {"aviary"}
