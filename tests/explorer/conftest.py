import pytest

from tests.support.checkpoints import make_tiny
from tests.support.engines import model_file
from tests.support.local import ThreadBackend


@pytest.fixture(scope="session")
def flock(tmp_path_factory, tiny, other_tiny):
    """Three chat models, one with markup in its details, and a model that only continues text."""
    marked = {"model_description": "<img src=x onerror=alert(1)>", "model_url": "javascript:alert(1)"}
    return ThreadBackend(
        model_file(tiny, "birds/wren"),
        model_file(other_tiny, "birds/lark"),
        model_file(tiny, "night/<b>owl's", **marked),
        model_file(make_tiny(tmp_path_factory.mktemp("base"), template=None), "dodo"),
    )
