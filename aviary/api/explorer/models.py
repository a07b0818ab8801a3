"""Describes models and aliases for the Explorer's page.

It leaves out what only an operator should see: nodes, processes, paths and the causes of failures.
"""

from typing import Any

from aviary.api.call import Call
from aviary.api.wire.encoding import Json
from aviary.service.backend import ModelCard


def describe_aliases(call: Call) -> list[Json]:
    """Describe each model alias that the API key may use for the Explorer web UI, sorted by name.

    `shares` gives the fraction of its traffic for each model that the key may use directly.
    """
    cards, described = call.backend.models(), []
    for name, shares in sorted(call.aliases().items(), key=lambda alias: alias[0].casefold()):
        members = [cards[model] for model in sorted(shares, key=shares.__getitem__, reverse=True)]
        described.append(
            {
                "id": name,
                "task": members[0].task,
                "context_length": min((card.context for card in members if card.context), default=None),
                "state": next((card.state for card in members if card.state != "ready"), "ready"),
                "shares": {
                    card.id: shares[card.id] / sum(shares.values())
                    for card in members
                    if call.may_use(card.id)
                },
            }
        )
    return described


def describe_model(card: ModelCard, status: dict[str, Any]) -> Json:
    """Return the Explorer's entry for a model, with the load and replicas from its `status`."""
    deployment, load = card.config.deployment_config, status.get("load", {})
    replicas = [*status.get("replicas", ()), *status.get("rollover_replicas", ())]
    return {
        "id": card.id,
        "description": card.description,
        "url": card.url,
        "task": card.task,
        "parent": card.parent,
        "context_length": card.context,
        "state": card.state,
        "load": {name: load.get(name, 0) for name in ("running", "queued", "kv_tokens_in_use")},
        "max_ongoing_requests": deployment.max_ongoing_requests,
        "max_replicas": deployment.autoscaling_config.most_replicas,
        "replicas": [
            {
                "state": replica["state"],
                "running": replica["load"]["running"],
                "workers": len(replica["workers"]),
                "kernels": sorted({worker["kernels"] for worker in replica["workers"]}),
                "weight_bytes": sum(worker["weight_bytes"] for worker in replica["workers"]),
            }
            for replica in replicas
        ],
    }
