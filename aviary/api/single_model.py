"""Helpers shared by the TGI and JetStream protocols, which both assume a single-model server."""

from typing import Any

from aviary.api.call import Call
from aviary.config.schema import SamplingDefaults
from aviary.errors import InvalidRequest, ModelNotFound
from aviary.service.backend import ModelCard

RANDOM_SETTINGS = frozenset({"temperature", "top_k", "top_p", "min_p", "typical_p"})

# These servers never applied a checkpoint's own sampling settings.
_NEUTRAL = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "typical_p": 1.0, "repetition_penalty": 1.0}


def only_model(call: Call, how_to_name: str) -> ModelCard:
    """Return the only local text generation model that the key may use, not counting its adapters.

    Raise ModelNotFound if there is not exactly one. `how_to_name` completes that error's "Name a model ...".
    """
    own = (card for card in call.models() if not card.config.is_remote)
    cards = {card.id: card for card in own if card.task in ("chat", "complete", None)}
    bases = [card for card in cards.values() if card.parent not in cards]
    if len(bases) == 1:
        return bases[0]
    if not bases:
        raise ModelNotFound("No model that generates text is deployed.", param="model")
    raise ModelNotFound(f"Name a model {how_to_name}. The models are: {', '.join(cards)}.", param="model")


def refuse_remote(card: ModelCard) -> None:
    """Raise InvalidRequest for a remote model, on a route that needs the model's tokenizer."""
    if card.config.is_remote:
        raise InvalidRequest(
            f"{card.id} is on another server, and this route needs its tokenizer.", param="model"
        )


def with_adapter(call: Call, card: ModelCard, adapter: str | None, param: str) -> ModelCard:
    """Return the card of the model's LoRA adapter, or `card` if none is named. Raise if it is unknown."""
    if not adapter:
        return card
    base = card.parent or card.id
    adapters = {other.id: other for other in call.models() if other.parent == base}
    if adapter not in adapters and card.config.engine_config.lora_source:
        return call.model(f"{base}:{adapter.removeprefix(f'{base}:')}")
    if adapter not in adapters:
        known = f"Its adapters are: {', '.join(adapters)}." if adapters else "It has none."
        raise ModelNotFound(f"{param}: {base} has no adapter {adapter[:200]!r}. {known}", param=param)
    return adapters[adapter]


def file_sampling(card: ModelCard) -> dict[str, Any]:
    """Return the sampling defaults in the model's YAML file, under `generate_kwargs`."""
    return card.config.engine_config.generation.generate_kwargs.model_dump(exclude_none=True)


def choose_sampling(card: ModelCard, given: dict[str, Any], *, at_random: bool) -> SamplingDefaults:
    """Return a TGI or JetStream request's sampling settings, with the checkpoint's defaults turned off.

    `given` comes first, and then the model's YAML file. The temperature defaults to 0 (greedy), or with
    `at_random` to the file's or 1.
    """
    in_file = file_sampling(card)
    defaults: dict[str, Any] = {name: value for name, value in _NEUTRAL.items() if name not in in_file}
    defaults["temperature"] = (in_file.get("temperature") or 1.0) if at_random else 0.0
    return SamplingDefaults.unchecked(defaults | given)
