"""The features that are requests: each one's model, sizes and requests, in Aviary's words."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import NamedTuple

from benchmarks.features import models
from benchmarks.features.contest import TOLERANCE, Work
from benchmarks.features.hosted.replies import CHAT, COMPLETIONS, EMBEDDINGS, RERANK, TRANSCRIPTIONS
from tests.support.seeing import asking, saved

# At this temperature a model does not repeat itself, which would let Aviary's drafts skip steps.
SAMPLED = {"temperature": 1.0, "ignore_eos": True}
_PROPERTY_TYPES = ({"type": "string"}, {"type": "integer"}, {"type": "boolean"}, {"enum": ["low", "high"]})


class Feature(NamedTuple):
    name: str
    model: models.Model
    make_work: Callable  # Takes the Inputs and a size's numbers.
    warm_ups: list[tuple]  # Tiny sizes.
    sizes: dict[str, tuple]
    tolerance: float = TOLERANCE


def completions(inputs, prompts, prompt_tokens, output_tokens, **fields):
    texts = [inputs.prompt(prompt_tokens) for _ in range(prompts)]
    return Work(COMPLETIONS, [{"prompt": text, "max_tokens": output_tokens} | fields for text in texts])


def schema_completions(inputs, prompts, prompt_tokens, output_tokens):
    """Ask for an object of a new schema, with so many properties that every answer runs to its limit."""
    names = inputs.names(output_tokens // 2)
    properties = dict(zip(names, cycle(_PROPERTY_TYPES), strict=False))
    schema = {"type": "object", "properties": properties, "required": names, "additionalProperties": False}
    fields = {"temperature": 1.0, "structured_outputs": {"json": schema}}
    return completions(inputs, prompts, prompt_tokens, output_tokens, **fields)


def embeddings(inputs, number):
    passages = inputs.passages(number)
    groups = (passages[start : start + 100] for start in range(0, number, 100))
    fields = {"encoding_format": "base64", "truncate_prompt_tokens": -1}
    return Work(EMBEDDINGS, [{"input": group} | fields for group in groups])


def reranking(inputs, number):
    return Work(RERANK, [{"query": inputs.passage(6), "documents": inputs.passages(number)}])


def transcriptions(inputs, number, seconds):
    return Work(TRANSCRIPTIONS, [{"file": inputs.recording(seconds, name)} for name in range(number)])


def photo_question(inputs, detail):
    message = asking(saved(inputs.photo(), "JPEG"), detail=detail)
    return Work(CHAT, [{"messages": [message], "max_tokens": 1}])


def _generating(name, model, make_work=completions, *, prompts=16, output_tokens=32, **fields):
    """Return a feature whose small input is one short prompt, and whose large one is many longer ones."""
    sizes = {
        f"1 x (32 in, {output_tokens} out)": (1, 32, output_tokens),
        f"{prompts} x (128 in, {output_tokens} out)": (prompts, 128, output_tokens),
    }
    warm_ups = [(1, 12, 4), (prompts, 12, 4)]  # vLLM compiles some code for one row, and again for many.
    return Feature(name, model, partial(make_work, **fields), warm_ups, sizes)


_PASSAGES = {"8 passages": (8,), "500 passages": (500,)}
_RECORDINGS = {"5 seconds": (1, 5), "4 minutes": (1, 240), "8 x 30 seconds": (8, 30)}
_PHOTOS = {"A photo, `detail: low`": ("low",), "A 1024x768 photo": ("auto",)}

# Features that share a model are neighbours, so that they share its servers.
FEATURES = [
    _generating("generation", models.SMOL, **SAMPLED),
    _generating("schemas", models.SMOL, schema_completions),
    _generating("logprobs", models.SMOL, logprobs=5, **SAMPLED),
    _generating("beams", models.SMOL, prompts=4, output_tokens=16, beam_width=4, n=4, ignore_eos=True),
    _generating("n", models.SMOL, prompts=4, n=4, **SAMPLED),
    _generating("lora", models.ADAPTED, **SAMPLED),
    _generating("recurrent", models.RECURRENT, **SAMPLED),
    _generating("ranks", models.SHARDED, **SAMPLED),
    Feature("embeddings", models.EMBEDDER, embeddings, [(8,)], _PASSAGES),
    Feature("rerank", models.RERANKER, reranking, [(8,)], _PASSAGES),
    Feature("speech", models.WHISPER, transcriptions, [(2, 5)], _RECORDINGS, 0.25),  # Transcripts differ.
    Feature("images", models.SMOLVLM, photo_question, [("low",)], _PHOTOS),
]
