"""A scripted upstream, and a gateway in front of it on each deployer."""

import secrets

import pytest

from aviary.config.service import ApiKey, digest_key
from tests.service.conftest import KEY, ok
from tests.support.fake_deployer import ADMIN_KEY, FakeService
from tests.support.local import entered
from tests.support.upstream import Upstream, remote_file, saying

UPSTREAM_KEY = "sk-upstream-4f9c1d7e2b6a"
PROTOCOLS = ["openai", "anthropic"]


@pytest.fixture(scope="package")
def upstream():
    with entered(Upstream().listening()) as server:
        yield server


@pytest.fixture(scope="package")
def in_process(tmp_path_factory):
    keys = [ApiKey(digest=digest_key(KEY.encode()), name="caller")]
    settings = {"keys": keys, "admin_allow": ["/", "remote"], "keep_alive_s": 0.2}
    with (
        pytest.MonkeyPatch.context() as patch,
        FakeService(tmp_path_factory.mktemp("gate"), **settings) as service,
    ):
        patch.setenv("UPSTREAM_KEY", UPSTREAM_KEY)
        yield service


class Gateway:
    """Adds remote models to a service, each under a new name."""

    def __init__(self, service, upstream):
        self.service, self.upstream, self.admin = service, upstream, service.admin(ADMIN_KEY)

    def add(self, script=None, protocol="openai", *, url=None, **settings):
        """Return a client for a new model, which the upstream answers with the script."""
        name = f"remote-{secrets.token_hex(4)}"
        self.upstream.scripts[name] = script or saying()
        self.put(
            remote_file(url or self.upstream.url, name, protocol, api_key_env="UPSTREAM_KEY", **settings)
        )
        return self.service.api(name, KEY)

    def put(self, file):
        return ok(self.admin.put(f"/models/{file['engine_config']['model_id']}", json=file))

    def seen(self, api):
        return self.upstream.seen[api.model]

    def sent(self, api):
        """Return the body of the last request that reached the upstream."""
        return self.seen(api)[-1].body

    def usage(self, api):
        """Return the model's requests, prompt tokens and output tokens."""
        rows = ok(self.admin.get("/usage", params={"model": api.model}))["data"]
        return tuple(
            sum(row[name] for row in rows) for name in ("requests", "prompt_tokens", "completion_tokens")
        )


@pytest.fixture
def gateway(in_process, upstream):
    return Gateway(in_process, upstream)
