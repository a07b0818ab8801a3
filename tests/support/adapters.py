"""LoRA adapters, made and run by PEFT."""

import torch

from tests.support.engines import reference_model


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
