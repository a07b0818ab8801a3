import pytest
from playwright.sync_api import expect

from aviary.config.service import ApiKey, digest_key
from tests.support.browser import Explorer, chromium
from tests.support.checkpoints import make_tiny
from tests.support.engines import model_file
from tests.support.local import ThreadBackend, serving
from tests.support.seeing import make_seeing

KEY, NARROW_KEY = "sk-explorer", "sk-wren-only"
ALIAS_KEY = "sk-alias-only"
PRICE = {"input": 1000, "output": 3000}
SCREENS = {
    "desktop": {},
    "phone": {"viewport": {"width": 390, "height": 740}, "is_mobile": True, "has_touch": True},
}


@pytest.fixture(scope="session")
def flock(tmp_path_factory, tiny, other_tiny):
    """Four chat models, one with markup in its details and one that sees, and a model that continues text."""
    make_seeing(seeing := tmp_path_factory.mktemp("seeing"), "gemma3")
    marked = {"model_description": "<img src=x onerror=alert(1)>", "model_url": "javascript:alert(1)"}
    return ThreadBackend(
        model_file(tiny, "birds/wren") | {"aliases": {"songbird": 3, "small": 1}},
        model_file(other_tiny, "birds/lark") | {"aliases": {"songbird": 1}, "price": PRICE},
        model_file(tiny, "night/<b>owl's", **marked),
        model_file(seeing, "raptors/eagle"),
        model_file(make_tiny(tmp_path_factory.mktemp("base"), template=None), "dodo"),
    )


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def url(flock, tmp_path_factory):
    keys = (
        ApiKey(digest=digest_key(KEY.encode())),
        ApiKey(digest=digest_key(NARROW_KEY.encode()), models=("birds/wren",)),
        ApiKey(digest=digest_key(ALIAS_KEY.encode()), models=("songbird", "small")),
    )
    with serving(
        flock, keys=keys, state=str(tmp_path_factory.mktemp("state")), max_body_bytes=1_000_000
    ) as url:
        yield url


@pytest.fixture
def screen():
    return "desktop"


@pytest.fixture
def explorer(browser, url, screen):
    with Explorer(browser, url, **SCREENS[screen]) as explorer:
        explorer.open("chat")
        explorer.sign_in(KEY)
        expect(explorer.page.get_by_role("combobox")).to_be_visible()
        explorer.set({"Max tokens": "6"})
        yield explorer
