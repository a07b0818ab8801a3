"""Runs the model preflight in a subprocess, since its imports would stall the service's requests."""

import asyncio
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping, Sequence

from aviary.cluster.capacity import Capacity
from aviary.cluster.environment import adopt_credentials, overridden
from aviary.cluster.preflight import Preflight, check_models
from aviary.cluster.upstream_keys import remote_version
from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.errors import AviaryError
from aviary.weights.fetch import Commits


async def check_in_subprocess(
    configs: Sequence[ModelConfig],
    capacity: Capacity,
    running: Sequence[ModelVersion],
    credentials: Mapping[str, str],
    commits: Mapping[str, Commits],
) -> Preflight:
    """Run `check_models` in a subprocess, and return its result or raise its error.

    `credentials` override the service's own. If all models are remote, no subprocess is needed.
    """
    if all(config.is_remote for config in configs):  # They have no files to read.
        return Preflight([remote_version(config, running, credentials) for config in configs], [])
    answer = await asyncio.to_thread(
        _run_subprocess, pickle.dumps((configs, capacity, running, credentials, commits))
    )
    if not answer:
        raise AviaryError("The check of the models failed. The service's log has the cause.")
    outcome: Preflight | AviaryError = pickle.loads(answer)
    if isinstance(outcome, AviaryError):
        raise outcome
    return outcome


def _run_subprocess(question: bytes) -> bytes:
    """Run this module in a subprocess on pickled arguments. Return its pickled answer, or b"" if it died."""
    with overridden({}):  # It waits until no model's own variables are in the environment.
        environment = dict(os.environ)
    command = [sys.executable, "-P", "-m", __name__]
    return subprocess.run(
        command, input=question, stdout=subprocess.PIPE, env=environment, check=False
    ).stdout


def _subprocess_main() -> None:
    """Read `check_models`' arguments from stdin, and write its result or error to stdout."""
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # Whatever a library prints must not get into the answer.
        configs, capacity, running, credentials, commits = pickle.load(sys.stdin.buffer)
        adopt_credentials(credentials)
        try:
            pickle.dump(check_models(configs, capacity, running, commits, upstream_keys=credentials), output)
        except AviaryError as error:
            pickle.dump(error, output)


if __name__ == "__main__":
    _subprocess_main()
