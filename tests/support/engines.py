"""The engine without Ray."""

from collections import defaultdict
from functools import cache

from aviary.config.schema import ModelConfig
from aviary.engine.loading import load_engine
from aviary.engine.request import Delta, Job, Sampling
from aviary.engine.tokenizer import ModelTokenizer
from aviary.kernels.select import instruction_sets

NATIVE = instruction_sets()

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


def make_engine(folder, *, threads=2, **settings):
    config = ModelConfig.model_validate(model_file(folder, **settings))
    return load_engine(config, folder, tokenizer_of(folder).vocabulary, threads=threads)


def job(prompt, max_tokens=16, *, generated=(), tenant="", **sampling):
    sampling = Sampling(max_tokens=max_tokens, **{"ignore_eos": True} | sampling)
    return Job(prompt=tuple(prompt), sampling=sampling, generated=tuple(generated), tenant=tenant)


def run(engine, *jobs):
    """Return each job's whole output."""
    wholes = defaultdict(Delta)
    for key, each in enumerate(jobs):
        engine.add(key, engine.prepare(each))
    while engine.load().running or engine.load().queued:
        for key, delta in engine.step():
            wholes[key].extend(delta)
    return [wholes[key] for key in range(len(jobs))]


@cache
def reference_model(folder):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def reference_logits(folder, tokens):
    import torch

    return reference_model(folder)(torch.tensor([list(tokens)])).logits[0]
