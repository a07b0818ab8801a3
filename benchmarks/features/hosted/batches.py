"""Runs the code of `aviary batch` and of `vllm run-batch` on many files, with one start.

Each command would load its model for every file, which takes far longer than the rows do. So each keeps its
engine here, and the feature `loading` times the whole commands.
"""

import atexit
import json
from contextlib import ExitStack
from copy import copy
from types import SimpleNamespace

RUN_BATCH = "/run-batch"


def aviary_batch(model_file):
    """Start Ray and one instance, which every later job takes for its own."""
    from aviary.batch import job

    atexit.register((cleanup := ExitStack()).close)
    cluster = job.JobCluster(None, cleanup)
    from aviary.batch import driver, plan  # They import Ray, which JobCluster has now set up.

    version = plan.plan_version(job.one_model(model_file), cluster.capacity, 1, print)
    cluster.start()
    instance = driver.start_instance(version, 0)
    cluster.start = lambda: None
    job.JobCluster = lambda *_: cluster
    plan.plan_version = lambda *_: version
    driver.start_instance = lambda *_: instance

    def run(source, target):
        order = job.BatchJob(
            model=model_file, input=source, output=target, parameters={}, restart=True, overwrite=True
        )
        job.run_job(order, SimpleNamespace(note=print, show=print))

    return {"run": run}


class VllmBatchRoute:
    """An ASGI middleware for `vllm serve`. It adds a route that runs `run-batch` on the server's engine."""

    def __init__(self, app):
        self._app, self._endpoints = app, None

    async def __call__(self, scope, receive, send):
        if scope.get("path") != RUN_BATCH:
            return await self._app(scope, receive, send)
        from starlette.requests import Request
        from starlette.responses import JSONResponse
        from vllm.entrypoints.launchers import run_batch

        state = scope["app"].state
        if not self._endpoints:  # The command builds these once, while it starts.
            self._endpoints = await run_batch.build_endpoint_registry(state.engine_client, state.args)
            run_batch.build_endpoint_registry = self._kept_endpoints
        options = copy(state.args)
        options.input_file, options.output_file = json.loads(await Request(scope, receive).body())
        options.output_tmp_dir = None
        await run_batch.run_batch(state.engine_client, options)
        return await JSONResponse({})(scope, receive, send)

    async def _kept_endpoints(self, **_):
        return self._endpoints
