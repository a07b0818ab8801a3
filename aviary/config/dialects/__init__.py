"""Rewrites other tools' model files as ours. Nothing else knows their spellings."""

from collections.abc import Callable
from typing import NamedTuple

from aviary.config.dialects.original import from_aviary, from_rayllm, from_rayllm_embedding
from aviary.config.dialects.serve_llm import from_serve_llm
from aviary.config.dialects.translation import Change, Translation
from aviary.config.document import Document


class _Dialect(NamedTuple):
    name: str
    rewrite: Callable[[Translation], None]


_AVIARY = _Dialect("Aviary 0.2", from_aviary)
_BY_TYPE = {
    "TextGenerationInferenceEngine": _AVIARY,
    "VLLMEngine": _Dialect("RayLLM 0.5", from_rayllm),
    "EmbeddingEngine": _Dialect("RayLLM 0.5", from_rayllm_embedding),
}
_TYPES = "TextGenerationInferenceEngine (Aviary 0.2), VLLMEngine or EmbeddingEngine (RayLLM 0.5)"

_OLD_TARGET = "deployment_config.autoscaling_config.target_num_ongoing_requests_per_replica"
# Aviary 0.2 documented a file with no type. One with all of these cannot be ours.
_AVIARY_TEMPLATE = (_OLD_TARGET, "engine_config.scheduler.policy", "engine_config.generation.prompt_format")
_OLD_KEYS = (
    _OLD_TARGET,
    "deployment_config.max_concurrent_queries",
    "engine_config.engine_kwargs",
    "engine_config.generation.generate_kwargs.do_sample",
    "engine_config.generation.generate_kwargs.max_new_tokens",
)


def translate(document: Document) -> tuple[str | None, tuple[Change, ...]]:
    """Rewrite an Aviary 0.2, RayLLM or Ray Serve LLM model file as ours, in place.

    Return its dialect's name and the changes. A file of ours gives None and no changes, and is refused if it
    has duplicate or outdated keys.
    """
    file = Translation(document)
    if not (dialect := _recognise(file)):
        document.refuse_repeats()
        for key in filter(file.has, _OLD_KEYS):
            file.refuse(
                key,
                "is an older spelling. Use today's (docs/migrating.md lists them), "
                f"or set engine_config.type to {_TYPES}",
            )
        return None, ()
    for repeat in document.repeats:
        file.note(".".join(map(str, repeat.keys)), f"is also on line {repeat.first_line}; the last counts")
    dialect.rewrite(file)
    return dialect.name, tuple(file.changes)


def _recognise(file: Translation) -> _Dialect | None:
    """Return the tool whose format a model file is in, with its translator, or None for Aviary's own.

    It removes `engine_config.type`. Raise SetupError for a Serve config, or an unsupported engine type.
    """
    if file.has("model_loading_config"):
        return _Dialect("Ray Serve LLM", from_serve_llm)
    if file.has("applications"):
        file.refuse("applications", "this is a Ray Serve config, not a model file; give it to `serve run`")
    kind = file.pop("engine_config.type")
    if kind is None:
        return _AVIARY if all(map(file.has, _AVIARY_TEMPLATE)) else None
    if kind == "TRTLLMEngine":
        file.refuse(
            "engine_config.type",
            "TRTLLMEngine is not supported: Aviary cannot run TensorRT engines. "
            "Use `type: VLLMEngine`, with the checkpoint that the engine was built from",
        )
    if str(kind) not in _BY_TYPE:
        file.refuse("engine_config.type", f"must be {_TYPES}, or left out")
    return _BY_TYPE[kind]
