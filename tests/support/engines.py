"""The engine without Ray."""

from collections import defaultdict
from functools import cache

import torch

from aviary.config.schema import ModelConfig, ModelInit
from aviary.engine.footprint import estimate_footprint
from aviary.engine.inputs.tokenizer import ModelTokenizer
from aviary.engine.loading import load_engine
from aviary.engine.request import Delta, Job, Sampling
from aviary.kernels.batch import Chunk, make_batch
from aviary.kernels.interface import BatchLimits
from aviary.kernels.select import instruction_sets
from aviary.modeling.decoder import Decoder

NATIVE = instruction_sets()
KERNELS = [*NATIVE, "avx512_emulated"]

QUANTIZED = {
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4"},
    "int8-cache": {"kv_cache_dtype": "int8"},
}

tokenizer_of = cache(ModelTokenizer)


def model_file(folder, model_id="tiny", *, init=None, policy=None, scaling=None, deployment=None, **engine):
    engine = {"model_id": model_id, "hf_model_id": str(folder)} | engine
    engine |= {
        "model_init_kwargs": init or {},
        "scheduler": {"policy": policy or {}} | engine.get("scheduler", {}),
    }
    return {"engine_config": engine, "scaling_config": scaling or {}, "deployment_config": deployment or {}}


def footprint_of(folder, **settings):
    return estimate_footprint(ModelConfig.model_validate(model_file(folder, **settings)))


def make_engine(folder, *, threads=2, **settings):
    """Load an engine that keeps its initial step costs, so that its drafts do not depend on the clock."""
    config = ModelConfig.model_validate(model_file(folder, **settings))
    engine = load_engine(config, folder, tokenizer_of(folder).vocabulary, threads=threads)
    if drafter := getattr(engine, "_drafter", None):
        drafter.cost.record = lambda *_: None
    return engine


def job(prompt, max_tokens=16, *, adapter="", **sampling):
    sampling = Sampling(max_tokens=max_tokens, **{"ignore_eos": True} | sampling)
    return Job(prompt=tuple(prompt), sampling=sampling, adapter=adapter)


def run(engine, *jobs):
    """Return each job's whole output."""
    wholes = defaultdict(Delta)
    for key, each in enumerate(jobs):
        engine.add(key, engine.prepare(each))
    while engine.load().running or engine.load().queued:
        for key, delta in engine.step():
            wholes[key].extend(delta)
    return [wholes[key] for key in range(len(jobs))]


def all_logits(folder, kernels, tokens, *, chunk=None, group=None, adapters=(), adapter=-1, **init):
    decoder, size = (
        Decoder(folder, kernels, ModelInit(**init), group, adapters=adapters),
        chunk or len(tokens),
    )
    blocks = range(len(tokens) // 16, -1, -1)
    decoder.allocate(len(blocks), BatchLimits(size, size, len(tokens)))
    pieces = {at: tokens[at : at + size] for at in range(0, len(tokens), size)}
    batches = (make_batch([Chunk(piece, at, blocks, len(piece), adapter)]) for at, piece in pieces.items())
    return torch.cat([decoder.forward(batch).to("cpu", copy=True) for batch in batches])


@cache
def reference_model(folder):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

    config = AutoConfig.from_pretrained(folder)
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    # The others leave out Gemma 2's softcap.
    eager = {"attn_implementation": "eager"} if config.model_type == "gemma2" else {}
    return auto.from_pretrained(folder, dtype=torch.float32, **eager).requires_grad_(False)


def reference_greedy(folder, prompt, count, **options):
    model = reference_model(folder)
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "pad_token_id": 0} | options
    tokens = model.generate(ids := torch.tensor([prompt]), attention_mask=torch.ones_like(ids), **options)
    return tokens[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()


def reference_logits(folder, tokens):
    return reference_model(folder)(torch.tensor([list(tokens)])).logits[0]
