import asyncio
from types import SimpleNamespace

import pytest

from aviary.api.health import service_health


@pytest.mark.parametrize(
    ("states", "status"),
    [
        (["idle", "starting", "starting"], 503),
        (["idle", "failed"], 503),
        (["idle", "ready", "starting"], 200),
        (["idle", "idle"], 200),
        ([], 503),
    ],
)
def test_a_sleeping_model_counts_only_if_all_sleep_by_choice(states, status):
    cards = {
        at: SimpleNamespace(state=each, healthy=each in ("idle", "ready")) for at, each in enumerate(states)
    }
    call = SimpleNamespace(backend=SimpleNamespace(models=lambda: cards))
    assert asyncio.run(service_health(call)).status_code == status
