import pytest


@pytest.fixture(scope="module", params=["embedded", pytest.param("ray", marks=pytest.mark.slow)])
def flags(request):
    """The same behaviour without Ray, and with two routers."""
    return ["--embedded"] if request.param == "embedded" else ["--routers", "2"]
