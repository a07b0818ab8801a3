"""The embedded server's backend and listener, over engines on threads, which start at once."""

import atexit
import socket
import tempfile
from contextlib import AsyncExitStack, contextmanager
from functools import cache

from aviary.api.app import create_app
from aviary.api.servers import serving_http
from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.config.service import ServiceConfig
from aviary.deployers.embedded.deployer import EmbeddedDeployer
from aviary.deployers.embedded.local_backend import LocalBackend
from aviary.engine.footprint import estimate_footprint
from aviary.loop_thread import LoopThread
from aviary.service.core import Service
from aviary.workers.client import EngineClient
from aviary.workers.launchers.thread import ThreadLauncher

shared_loop = cache(LoopThread)


class ThreadBackend(LocalBackend):
    """Takes what `model_file` returns."""

    def __init__(self, *files):
        super().__init__(service := Service(), EmbeddedDeployer(service))
        self.replicas = {}  # By model id.
        for file in files:
            one_thread = file | {"scaling_config": {"num_cpus_per_worker": 1} | file["scaling_config"]}
            shared_loop().call(self._add(ModelConfig.model_validate(one_thread)))

    async def _add(self, config):
        version = ModelVersion(config=config, footprint=estimate_footprint(config))
        client = EngineClient(version, ThreadLauncher, owns_process=False)
        self.replicas[config.model_id] = self.deployer.serve(client)
        atexit.register(lambda: shared_loop().call(client.close()))
        await client.wait_ready()


class _WithState:
    """A backend's models, with keys, limits and usage of its own. So tests can share the engines."""

    _OWN = ("directory", "admit", "charge", "reserve", "record_usage", "control", "totals")

    def __init__(self, backend):
        self._backend, self.service = backend, Service()
        self.service.counters = backend.counters
        self.service.deploy_with(backend.deployer)
        self._own = LocalBackend(self.service, backend.deployer)

    def __getattr__(self, name):
        return getattr(self._own if name in self._OWN else self._backend, name)


@contextmanager
def with_state(backend, **settings):
    """Yield the backend on a state, by default a new one, and the ServiceConfig that `settings` make."""
    with tempfile.TemporaryDirectory() as folder:
        config, opened = ServiceConfig(**{"state": folder} | settings), _WithState(backend)
        is_folder = not config.state.startswith("s3://")  # A bucket is only for the routes' files.
        shared_loop().call(
            opened.service.open(config if is_folder else config.model_copy(update={"state": folder}), "")
        )
        try:
            yield opened, config
        finally:
            shared_loop().call(opened.service.close())


@contextmanager
def entered(manager):
    """Hold an asynchronous context on the backends' loop."""
    stack = AsyncExitStack()
    try:
        yield shared_loop().call(stack.enter_async_context(manager))
    finally:
        shared_loop().start(stack.aclose()).result(60)


@contextmanager
def serving(backend, **settings):
    """Yield the URL. `settings` are a ServiceConfig's."""
    with (
        with_state(backend, **settings) as (opened, config),
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with entered(serving_http(create_app(opened, config), listener)):
            yield url
