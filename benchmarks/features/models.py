"""The models, and their files. Those that are made here are kept in the run's folder for later runs."""

import shutil
import sys
from functools import cache
from typing import NamedTuple

import yaml

from benchmarks.features.processes import run_command
from tests.support import checkpoints

ADAPTER, ADAPTER_RANK = "adapter", 16
_download = cache(checkpoints.download)  # Timed starts look their checkpoint up too.


class Model(NamedTuple):
    name: str
    repo: str
    shape: dict | None = None  # With this config, it has seeded weights, and only the repo's tokenizer.
    has_adapter: bool = False
    ranks: int = 1
    library: str = ""  # The function in hosted/libraries.py that loads its peers, if they are not servers.

    @property
    def asked_as(self):
        """The `model` of its requests."""
        return ADAPTER if self.has_adapter else self.name


_SEEDED = {"num_hidden_layers": 8, "hidden_size": 1024, "intermediate_size": 3072, "num_key_value_heads": 4}
_SEEDED |= {"vocab_size": 49152, "max_position_embeddings": 8192, "tie_word_embeddings": True}
_SEEDED |= {"bos_token_id": 1, "eos_token_id": 2}
# Qwen3.5's recurrent layers, in a family that vLLM loads without torchvision. It must have some experts.
_QWEN = {"model_type": "qwen3_next", "num_attention_heads": 4, "linear_num_value_heads": 16}
_QWEN |= {"num_experts": 4, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 2048}

SMOL = Model("smol", checkpoints.SMOL)
LARGER = Model("larger", "HuggingFaceTB/SmolLM2-360M-Instruct")
ADAPTED = Model("smol", checkpoints.SMOL, has_adapter=True)
RECURRENT = Model("recurrent", checkpoints.SMOL, _SEEDED | _QWEN)
# vLLM cannot split SmolLM2's odd number of heads.
SHARDED = Model(
    "sharded", checkpoints.SMOL, _SEEDED | {"model_type": "llama", "num_attention_heads": 16}, ranks=2
)
EMBEDDER = Model("embedder", checkpoints.MINILM, library="embedders")
RERANKER = Model("reranker", checkpoints.RERANKER, library="rerankers")
WHISPER = Model("whisper", checkpoints.WHISPER, library="transcribers")
SMOLVLM = Model("smolvlm", "HuggingFaceTB/SmolVLM-256M-Instruct", library="image_readers")


def _made_once(path, make):
    """Return `path`. If it is missing, `make` writes it under another name, so a half is never kept."""
    if not path.exists():
        make(partial := path.with_name(f"partial-{path.name}"))
        partial.rename(path)
    return path


def checkpoint(setup, model):
    """Return the folder of the model's weights."""
    source = _download(model.repo)

    def write_seeded(folder):
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        torch.manual_seed(0)
        config = AutoConfig.for_model(**model.shape)
        AutoModelForCausalLM.from_config(config).to(torch.bfloat16).save_pretrained(folder)
        for path in source.glob("tokenizer*.json"):
            shutil.copyfile(path, folder / path.name)

    return _made_once(setup.folder / model.name, write_seeded) if model.shape else source


def adapter(setup, model):
    """Return the folder of a seeded LoRA adapter on all the model's linear layers."""

    def write(folder):
        from tests.support.adapters import make_adapter

        make_adapter(folder, checkpoint(setup, model), r=ADAPTER_RANK)

    return _made_once(setup.folder / f"{model.name}-adapter", write)


def model_file(setup, model):
    """Write Aviary's file for the model, with default settings, and return its path."""
    engine = {"model_id": model.name, "hf_model_id": str(checkpoint(setup, model))}
    if model.has_adapter:
        engine["lora_adapters"] = [{"model_id": ADAPTER, "hf_model_id": str(adapter(setup, model))}]
    path = setup.folder / f"{model.name}.yaml"
    path.write_text(yaml.safe_dump({"engine_config": engine, "scaling_config": {"num_workers": model.ranks}}))
    return path


def gguf(setup, model):
    """Return the model as a GGUF file in bfloat16, from llama.cpp's own converter."""
    flags = ["--no-mtp"] if model == RECURRENT else []  # The converter expects it to have a draft head.
    return _convert(setup, model.name, "convert_hf_to_gguf.py", checkpoint(setup, model), *flags)


def adapter_gguf(setup, model):
    arguments = adapter(setup, model), "--base", checkpoint(setup, model)
    return _convert(setup, f"{model.name}-adapter", "convert_lora_to_gguf.py", *arguments)


def _convert(setup, name, script, *arguments):
    def write(path):
        command = [sys.executable, setup.peer_file(f"llama.cpp/{script}"), *arguments]
        run_command(setup, f"convert-{name}", [*command, "--outtype", "bf16", "--outfile", path])

    return _made_once(setup.folder / f"{name}.gguf", write)
