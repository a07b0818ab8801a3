"""Load shedding: caps the requests in one process before any work is spent on them."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from aviary.api.call import Call
from aviary.api.records import annotate
from aviary.errors import Overloaded
from aviary.service import metrics
from aviary.workers.admission import Admission, capacity_of


class Shedder:
    """Rejects requests over a model's capacity early, and paces the start of the others."""

    def __init__(self) -> None:
        self._admissions: defaultdict[str, Admission] = defaultdict(Admission)  # By model.
        self._turn = asyncio.Lock()

    @contextmanager
    def hold(self, call: Call) -> Iterator[None]:
        """Count the request against its model's capacity for the block, or raise Overloaded if it is full.

        The capacity is that of the model and its fallbacks at their maximum replica counts. Each replica also
        has its own limit. A request that names an alias, or no usable model, is not counted.
        """
        name, key = call.body.get("model"), call.key
        card = call.backend.models().get(name) if isinstance(name, str) else None
        if not card or not call.may_use(card.id):
            yield
            return
        admission, tenant = self._admissions[card.parent or card.id], key.tenant if key else ""
        configs = [model.config for model in (card, *call.fallbacks(card))]
        try:
            admission.check(
                tenant,
                sum(
                    capacity_of(model.deployment_config) * model.autoscaling.most_replicas
                    for model in configs
                ),
            )
        except Overloaded as error:
            annotate(model=card.id)
            call.backend.counters.add(metrics.STARTED, card.counted_as)
            call.backend.counters.add(metrics.ERRORED, card.counted_as, label=error.code or "")
            raise
        with admission.hold(tenant, 1, None):
            yield

    async def take_turn(self) -> None:
        """Let only one request start per event loop iteration, so probes and streams are not starved."""
        async with self._turn:
            await asyncio.sleep(0)
