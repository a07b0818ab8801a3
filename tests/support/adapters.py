"""LoRA adapters, made and run by PEFT."""

import threading
from functools import cache

import torch

from tests.support.engines import reference_logits, reference_model

_PROMPT = tuple(range(20, 60))
_referring = threading.Lock()


def _fresh_model(base):
    return reference_model.__wrapped__(base)  # PEFT changes the model that it is given.


def make_adapter(folder, base, *, seed=0, **settings):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}
    model = get_peft_model(_fresh_model(base), LoraConfig(**defaults | settings))
    for name, parameter in model.named_parameters():
        if "magnitude" in name or "modules_to_save" in name:  # As training would.
            parameter.data *= 1 + 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def peft_logits(base, adapter, tokens):
    from peft import PeftModel

    with torch.no_grad():
        return PeftModel.from_pretrained(_fresh_model(base), adapter)(torch.tensor([list(tokens)])).logits[0]


@cache
def _reference_logprobs(base, adapter):
    logits = peft_logits(base, adapter, _PROMPT) if adapter else reference_logits(base, _PROMPT)
    return logits[-1].log_softmax(0)


def assert_answers_as_peft(api, base, adapter, tolerance=2e-4):
    """Compare the scores of the likeliest tokens after a prompt that is long enough to be cached."""
    with _referring:
        expected = _reference_logprobs(base, adapter).topk(5).values
    [choice] = api.complete(list(_PROMPT), max_tokens=1, temperature=0, logprobs=5)["choices"]
    best = choice["logprobs"]["token_logprobs"][0]
    assert abs(best - expected[0]) < tolerance
    scores = torch.tensor(list(choice["logprobs"]["top_logprobs"][0].values()))  # Tokens may share a text.
    assert (scores[:, None] - expected).abs().min(1).values.max() < tolerance


def upload_adapter(client, bucket, prefix, folder):
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        client.put_object(Bucket=bucket, Key=f"{prefix}/{name}", Body=(folder / name).read_bytes())
