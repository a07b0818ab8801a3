"""Writes the Helm chart's generated files: `make generated`."""

import tomllib

from aviary.deploy.helm import BASES, write_base
from tests.support.helm import CHART
from tests.support.paths import ROOT


def generated_files():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    chart = (
        "# `make generated` writes this file from pyproject.toml.\n"
        f"apiVersion: v2\nname: aviary\ndescription: {project['description']}\n"
        f'version: {project["version"]}\nappVersion: "{project["version"]}"\n'
    )
    return {"Chart.yaml": chart} | {f"files/{name}.yaml": write_base(name) for name in BASES}


if __name__ == "__main__":
    for name, text in generated_files().items():
        (CHART / name).write_text(text)
