"""The real service and routes over a deployer with no processes, so that policy is tested in seconds."""

import asyncio
import socket
import zlib
from contextlib import ExitStack
from pathlib import Path

import yaml
from typer.testing import CliRunner

from aviary.cli.main import app
from aviary.cluster.preflight import Preflight
from aviary.cluster.upstream_keys import remote_version
from aviary.cluster.version import ModelVersion
from aviary.config.service import ServiceConfig, digest_key
from aviary.deployers.embedded.deployer import EmbeddedDeployer
from aviary.deployers.embedded.listeners import listening
from aviary.deployers.embedded.local_backend import LocalBackend
from aviary.engine.footprint import Footprint
from aviary.engine.formats.description import ChatFormat
from aviary.engine.formats.known import TOOL_FORMATS
from aviary.engine.inputs.allowance import fit_allowances
from aviary.engine.interface import Load
from aviary.engine.limits import Limits
from aviary.engine.request import Delta, Job, Prepared, Sampling
from aviary.errors import AviaryError, SetupError
from aviary.service.core import Service
from aviary.workers.messages import WorkerInfo
from aviary.workers.reports import ReplicaReport
from tests.support import service as real
from tests.support.local import entered, shared_loop

ADMIN_KEY, READ_KEY = "admin-secret", "read-secret"
CHAT = ChatFormat(tools=TOOL_FORMATS["hermes"])
LIMITS = Limits(context=2048, max_input=2047, kv_tokens=8192, prefill_tokens=256, max_sequences=64)


class FakeClient:
    """An engine client whose every token is a word made from its checkpoint's name. `broken` cannot start."""

    def __init__(self, version, on_change):
        self.version, self.changes, self.state, self.detail = version, 0, "starting", ""
        self._on_change, self._aborted = on_change, set()
        self._word = f" w{zlib.crc32(version.config.engine_config.checkpoint.encode()):x}"
        self._workers = (WorkerInfo(id(self), "node", "fake", 1, self._word, LIMITS),)
        self._starting = asyncio.create_task(self._start())

    async def _start(self):
        await asyncio.sleep(0.02)
        is_broken = "broken" in self.version.config.engine_config.checkpoint
        self.state, self.detail = ("failed", "its weights are broken") if is_broken else ("ready", "")
        self.changes += 1
        self._on_change()

    def report(self, name, node):
        return ReplicaReport(name, "", "", 0, node, self.state, self.detail, self._workers, Load(), 0, 0)

    async def wait_ready(self):
        await asyncio.shield(self._starting)
        if self.state == "failed":
            raise SetupError(self.detail)

    async def close(self):
        self.state = "parked"

    def abort(self, ticket):
        self._aborted.add(ticket)

    async def submit(self, ticket, request, receiver):
        sampling = Sampling(max_tokens=request.sampling.max_tokens or request.fallback_max_tokens or 16)
        prompt = request.prompts[0] if isinstance(request.prompts[0], tuple) else (1, 2, 3)
        jobs = tuple(Job(prompt=prompt, sampling=sampling, choice=at) for at in range(request.choices))
        try:
            await self.wait_ready()
            prepared = fit_allowances(
                request, Prepared(jobs=jobs, prompt_tokens=len(prompt), chat_format=CHAT)
            )
        except AviaryError as error:
            return error
        receiver.accept(self._word, prepared)
        for left in reversed(range(prepared.jobs[0].sampling.max_tokens)):
            await asyncio.sleep(0.001)
            assert self.state == "ready", "It was closed with a request running."
            if ticket in self._aborted:
                break
            for index in range(len(jobs)):
                receiver.receive(index, Delta([7], self._word, finish=None if left else "length"))
        return None


class FakeDeployer(EmbeddedDeployer):
    """It has room for `room` deployments. A checkpoint with `embedder` in its name embeds."""

    room = 100

    async def preflight(self, configs, running, credentials, commits):
        versions = [
            remote_version(each, running, credentials) if each.is_remote else fake_version(each)
            for each in configs
        ]
        return Preflight(versions, [])

    async def has_room(self, demands):
        return len(self.replicas) + len(demands) <= self.room

    def _new_client(self, version, on_change):
        return FakeClient(version, on_change)


def fake_version(config):
    task = "embed" if "embedder" in config.engine_config.checkpoint else "chat"
    return ModelVersion(config=config, footprint=Footprint(task=task, limits=LIMITS, worker_bytes=(1,)))


class FakeService(real.Service):
    """Stands in for a running `aviary run`. Its commands go through the admin routes, in this process."""

    def __init__(self, folder, **settings):
        super().__init__(folder, {"AVIARY_ADMIN_KEY": ADMIN_KEY})
        admin = {
            "admin_digest": digest_key(ADMIN_KEY.encode()),
            "admin_read_digest": digest_key(READ_KEY.encode()),
        }
        defaults = {"state": str(folder / "state"), "service_name": "fake", "admin_allow": ["/"]}
        self.settings, self._cleanup = ServiceConfig(**defaults | admin | settings), ExitStack()
        self.core = Service(self.url)
        self.deployer, self.state = FakeDeployer(self.core), Path(self.settings.state)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self._cleanup.close()

    def start(self):
        shared_loop().call(self.core.open(self.settings, ""))
        self._cleanup.callback(lambda: shared_loop().call(self.core.close()))
        listener = self._cleanup.enter_context(socket.create_server(("127.0.0.1", self.port)))
        backend, log = (
            LocalBackend(self.core, self.deployer),
            lambda line: self.core.history.add_requests([line]),
        )
        self._cleanup.enter_context(entered(listening(backend, self.settings, listener, log)))
        return self

    def command(self, *arguments, status=0):
        return over_http(self, *arguments, status=status).output

    def report(self, *arguments):
        return yaml.safe_load(over_http(self, *arguments, "--json").stdout)

    def status(self):
        return self.admin().get("/status").json()


def over_http(service, *arguments, status=0):
    """Run a managing command in this process, with only the service's URL and the admin credential."""
    result = CliRunner().invoke(
        app,
        [*arguments, "--address", service.url],
        env={"AVIARY_ADMIN_KEY": ADMIN_KEY},
        catch_exceptions=False,
    )
    assert result.exit_code == status, result.output
    return result
