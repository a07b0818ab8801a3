"""Other projects' clients and model files."""

import importlib
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.paths import DATA

CLIENTS = Path(sys.prefix) / "clients"  # `make install` puts them here, without their dependencies.

_OLD_FOLDERS = ("aviary-0.2-models", "rayllm-0.5-models")  # These files are not ours to ship.
HAS_OLD_FILES = all((DATA / folder).is_dir() for folder in _OLD_FOLDERS)
needs_old_files = pytest.mark.skipif(
    not HAS_OLD_FILES, reason=f"needs {' and '.join(_OLD_FOLDERS)} in TEST_DATA"
)


def import_client(name):
    """The folder does not stay on the path: it also has a package named `benchmarks`."""
    assert CLIENTS.is_dir(), "run `make install`"
    sys.path.append(str(CLIENTS))
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(str(CLIENTS))


def old_llama(folder, weights):
    """A Llama 2 file with only its weights and its resources changed."""
    file = yaml.safe_load((DATA / folder / "meta-llama--Llama-2-7b-chat-hf.yaml").read_text())
    file["engine_config"]["hf_model_id"] = str(weights)
    file["scaling_config"] |= {"num_gpus_per_worker": 0, "num_cpus_per_worker": 1}
    return file
