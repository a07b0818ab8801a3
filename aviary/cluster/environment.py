"""The environment variables of Aviary's Ray processes. Ray reads most of them once, at import."""

import os
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from aviary.config.schema import HUB_TOKENS

# Serve's defaults cost about four times as much CPU for each token.
QUICK_REPLICAS = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_SERVE_EVENT_LOOP_MONITORING_INTERVAL_S": "30",
    "RAY_SERVE_HANDLE_AUTOSCALING_METRIC_PUSH_INTERVAL_S": "1",
    "RAY_SERVE_REPLICA_AUTOSCALING_METRIC_PUSH_INTERVAL_S": "1",
}

QUICK_NODES = {
    "RAY_SERVE_PROXY_USE_GRPC": "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),  # A whole response may be one message.
    # By default, a dead proxy is replaced only after half a minute.
    "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "0.5",
    "RAY_worker_niceness": "0",  # By default the engine would rank below Ray's daemons.
}
NO_USAGE_STATS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled"}
_QUIET_CLUSTER = QUICK_NODES | {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_preload_python_modules": "aviary.cluster.preload",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_raylet_check_gc_period_milliseconds": "5000",
    # Only an autoscaler needs it, and there is none.
    "RAY_gcs_pull_resource_loads_period_milliseconds": "60000",
    "RAY_health_check_period_ms": "10000",  # `aviary run` watches its one raylet itself.
    "RAY_io_context_monitor_probe_interval_ms": "30000",
    "RAY_kill_idle_workers_interval_ms": "2000",
    "RAY_local_fs_monitor_interval_ms": "5000",
    "RAY_report_worker_backlog_interval_ms": "10000",
    "RAY_debug_dump_period_milliseconds": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",  # Only the dashboard needs it, and there is none.
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
}

# On EC2, a user who wants the instance's role sets this to false.
NO_CLOUD_METADATA = {"AWS_EC2_METADATA_DISABLED": "true"}
_CONTACT_NOTHING = NO_USAGE_STATS | {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Makes the node's address loopback, on Linux too.
    "RAY_AUTH_MODE": "token",
}

# Holds PYTHONPATH as it was before a launcher added its `sys.path`.
GIVEN_PYTHONPATH = "AVIARY_GIVEN_PYTHONPATH"

_overriding = threading.RLock()

SOURCE_SECRETS = HUB_TOKENS | {"AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"}
_HUB_LOGIN = "hub login"
_CREDENTIALS = (
    "HF_ENDPOINT",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_PROFILE",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_MAX_ATTEMPTS",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
)


def set_defaults(variables: Mapping[str, str]) -> None:
    """Set each environment variable that is not set already."""
    for name, value in variables.items():
        os.environ.setdefault(name, value)


def collective_variables(host: str) -> dict[str, str]:
    """Return the variables that bind Gloo and NCCL to the interface that has the address `host`.

    They would otherwise pick one themselves, which may not be the cluster's. NCCL's NVLS is turned off too.
    """
    import psutil

    variables = {"NCCL_NVLS_ENABLE": "0"}  # It hangs where a group has only some of a machine's GPUs.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            variables |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    return variables


def foreign_environment(variables: Mapping[str, str]) -> dict[str, str]:
    """Return a copy of this process's environment for a program with its own Python, such as vLLM.

    Only PYTHONPATH differs, so that it does not see our packages: it is the one in `variables`, or else the
    one that the user started Aviary with. The rest of `variables` is not used.
    """
    environment = dict(os.environ)
    given_path = environment.pop(GIVEN_PYTHONPATH, environment.get("PYTHONPATH", ""))
    return environment | {"PYTHONPATH": variables.get("PYTHONPATH", given_path)}


def prepare_process() -> None:
    """Set default variables that quiet the Hub's libraries, and turn off their telemetry and Ray's uv hook.

    Call this before they or Ray are imported.
    """
    set_defaults(
        {
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",
            "HF_HUB_VERBOSITY": "error",
            "TRANSFORMERS_VERBOSITY": "error",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # It would ship the working directory to each worker.
        }
    )


def prepare_for_private_cluster(token_path: str | None = None) -> None:
    """Set Ray's variables for a cluster that Aviary owns: loopback only, token auth, no telemetry.

    `token_path` is the file with its auth token. Call this before Ray is imported.
    """
    set_defaults(NO_CLOUD_METADATA | QUICK_REPLICAS | _QUIET_CLUSTER)
    os.environ.update(_CONTACT_NOTHING)
    if token_path:
        os.environ.pop("RAY_AUTH_TOKEN", None)
        os.environ["RAY_AUTH_TOKEN_PATH"] = token_path


def read_credentials() -> dict[str, str]:
    """Return this process's Hub and AWS credentials, to pass to actors as arguments.

    They must not go in a runtime environment, which Ray writes into its logs.
    """
    from huggingface_hub import get_token

    found = {name: os.environ.get(name) for name in _CREDENTIALS} | {"HF_TOKEN": get_token()}
    if found["HF_TOKEN"] and not any(map(os.environ.get, HUB_TOKENS)):
        found[_HUB_LOGIN] = _login_file()
    return {name: value for name, value in found.items() if value}


def adopt_credentials(credentials: Mapping[str, str]) -> None:
    """Put the credentials from `read_credentials` into this process's environment.

    They may come from another machine, so an AWS profile is used only if it exists here. A Hub login of this
    machine is left to its own token file.
    """
    given = dict(credentials)
    login, profile = given.pop(_HUB_LOGIN, None), given.pop("AWS_PROFILE", None)
    if "AWS_ACCESS_KEY_ID" in given:  # The node's own token belongs to another key.
        for name in ("AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN"):
            os.environ.pop(name, None)
    os.environ.update(given)
    if profile:
        from botocore.session import Session

        if profile in Session().available_profiles:  # boto3 refuses to start with one that is missing.
            os.environ["AWS_PROFILE"] = profile
    if login and login == _login_file():  # A login may expire, and only its own file renews it.
        for name in HUB_TOKENS:
            os.environ.pop(name, None)


def credentials_among(variables: Mapping[str, str]) -> dict[str, str]:
    """Return those of the environment `variables` that are Hub or AWS credentials or endpoints."""
    return {name: value for name, value in variables.items() if name in (*_CREDENTIALS, *HUB_TOKENS)}


def without_secrets(runtime_env: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a runtime environment without the Hub and AWS secrets in its `env_vars`.

    Ray may log it. Our processes read those secrets from the model file.
    """
    if not (variables := runtime_env.get("env_vars")):
        return dict(runtime_env)
    public = {name: value for name, value in variables.items() if name not in SOURCE_SECRETS}
    return {**runtime_env, "env_vars": public}


def _login_file() -> str:
    """Return HOST:PATH of the Hub's token file, which shows whether two processes share a login."""
    from huggingface_hub import constants

    return f"{socket.gethostname()}:{constants.HF_TOKEN_PATH}"


@contextmanager
def overridden(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the length of a block.

    One thread holds it at a time, so that no model sees another's variables.
    """
    with _overriding:
        before = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        try:
            yield
        finally:
            for name in variables:
                del os.environ[name]
            os.environ.update(before)
