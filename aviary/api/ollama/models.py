"""Names and describes models as Ollama does."""

import time
from dataclasses import replace
from hashlib import sha256

from aviary.api.call import Call
from aviary.api.ollama.answers import timestamp
from aviary.api.wire.encoding import Json
from aviary.config.dialects.ollama_options import ollama_option_name
from aviary.service.backend import ModelCard

_LATEST = ":latest"
_FOR_EVER_S = 100 * 365 * 86400
_CAPABILITIES = {"chat": ["completion", "tools"], "complete": ["completion"], "embed": ["embedding"]}


def our_name(name: str, call: Call) -> str:
    """Resolve an Ollama model name, with or without `:latest`, to a model id or alias.

    An unknown name is returned without `:latest`, and raises nothing.
    """
    models = call.backend.models()
    if name in models:
        return name
    known = {*models, *call.aliases()}
    plain = name.removesuffix(_LATEST)
    return next((spelling for spelling in (name, plain, name + _LATEST) if spelling in known), plain)


def listed_cards(call: Call) -> list[ModelCard]:
    """Return the cards of the key's models and aliases, without those whose task Ollama lacks.

    An alias gets the card of its model with the largest share, under the alias's name.
    """
    cards = call.backend.models()
    aliases = (
        replace(cards[max(shares, key=shares.__getitem__)], id=name)
        for name, shares in call.aliases().items()
    )
    return [card for card in (*call.models(), *aliases) if card.task in (*_CAPABILITIES, None)]


def describe_listed(card: ModelCard) -> Json:
    """Return a model's entry in /api/tags."""
    name = card.id if ":" in card.id else card.id + _LATEST
    return {
        "name": name,
        "model": name,
        "modified_at": timestamp(card.created),
        "size": card.size_bytes,
        "digest": sha256(f"{card.config.engine_config.checkpoint}@{card.revision}".encode()).hexdigest(),
        "details": _details(card),
    }


def describe_loaded(card: ModelCard) -> Json:
    """Return a model's entry in /api/ps. `expires_at` is the latest time at which it unloads if idle."""
    config = card.config
    stays_s = _FOR_EVER_S if config.autoscaling.min_replicas else config.autoscaling.idle_delay_s
    return describe_listed(card) | {
        "expires_at": timestamp(time.time() + min(stays_s, _FOR_EVER_S)),
        "size_vram": card.size_bytes if config.scaling_config.num_gpus_per_worker else 0,
        "context_length": card.context,
    }


def describe_in_full(card: ModelCard) -> Json:
    """Return the response of /api/show for a model."""
    generation, details = card.config.engine_config.generation, _details(card)
    defaults = generation.generate_kwargs.model_dump(exclude_none=True)
    parameters = [f"{ollama_option_name(name)} {value}" for name, value in defaults.items()]
    parameters += [f'stop "{stop}"' for stop in generation.stopping_sequences if isinstance(stop, str)]
    parameters += [f"num_ctx {card.context}"] * bool(card.context)
    family = details["family"]
    return {
        "modified_at": timestamp(card.created),
        "details": details,
        "parameters": "\n".join(parameters),
        "system": generation.default_system_message,
        "template": "",
        "modelfile": "",
        "capabilities": [*_CAPABILITIES.get(card.task or "chat", ()), *card.abilities],
        "model_info": {"general.architecture": family, "general.basename": card.id}
        | ({f"{family}.context_length": card.context} if card.context else {}),
    }


def _details(card: ModelCard) -> Json:
    """Return Ollama's `details` object for a model."""
    engine, family = card.config.engine_config, card.family or "unknown"
    return {
        "parent_model": card.parent or "",
        "format": "remote" if engine.remote else "aviary",
        "family": family,
        "families": [family],
        "parameter_size": "",
        "quantization_level": engine.model_init_kwargs.quantize or "",
    }
