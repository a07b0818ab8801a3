"""The embedded server's backend and listener, over engines on threads, which start at once."""

import atexit
import socket
from contextlib import AsyncExitStack, contextmanager
from functools import cache

from aviary.api.app import create_app
from aviary.api.servers import serving_http
from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.config.service import ServiceConfig
from aviary.deployers.embedded.local_backend import LocalBackend, LocalReplica
from aviary.engine.footprint import estimate_footprint
from aviary.workers.client import EngineClient
from aviary.workers.launchers.thread import ThreadLauncher
from aviary.workers.loop_thread import LoopThread

shared_loop = cache(LoopThread)


class ThreadBackend(LocalBackend):
    """Takes what `model_file` returns."""

    def __init__(self, *files):
        super().__init__()
        for file in files:
            one_thread = file | {"scaling_config": {"num_cpus_per_worker": 1} | file["scaling_config"]}
            shared_loop().call(self._add(ModelConfig.model_validate(one_thread)))

    async def _add(self, config):
        version = ModelVersion(config=config, footprint=estimate_footprint(config))
        replica = self.replicas[config.model_id] = LocalReplica(
            EngineClient(version, ThreadLauncher, owns_process=False)
        )
        atexit.register(lambda: shared_loop().call(replica.client.close()))
        await replica.client.wait_ready()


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
    app = create_app(backend, service := ServiceConfig(**settings))
    if not service.state_location.startswith("s3://"):
        shared_loop().call(backend.administration.open(service.state_location, keeps_models=False))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with entered(serving_http(app, listener)):
            yield url
