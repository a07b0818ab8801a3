"""The coordinator's calls to Serve, which it makes from several threads."""

import time
from concurrent.futures import ThreadPoolExecutor

from ray import cloudpickle, serve
from ray.serve.config import RequestRouterConfig
from ray.serve.schema import DeploymentSchema, ServeStatus

from aviary.config.service import ServiceConfig
from aviary.deployers.ray.coordinator import apps
from aviary.deployers.ray.routers import RouterPlacement


def test_reading_a_status_does_not_fail_a_deployment_on_another_thread(monkeypatch):
    settings, deployed = RequestRouterConfig().model_dump(), []

    def status():
        DeploymentSchema(name="model", request_router_config=settings)  # As Serve does for each deployment.
        return ServeStatus()

    monkeypatch.setattr(serve, "status", status)
    monkeypatch.setattr(cloudpickle, "dumps", lambda _: time.sleep(0.1) or b"")
    monkeypatch.setattr(serve, "run_many", lambda targets, **_: deployed.extend(targets))
    apps.deploy_router(ServiceConfig(), None, RouterPlacement())  # The first one imports the router.
    with ThreadPoolExecutor(1) as thread:
        state = thread.submit(apps.app_state, "owl")
        time.sleep(0.03)  # So that the status is under way.
        apps.deploy_router(ServiceConfig(), None, RouterPlacement())
        assert state.result() == "NOT_STARTED" and len(deployed) == 2
