"""The checkpoint that is to be quantized: whether it can be, and which of its matrices."""

from typing import Any

from torch.nn import Linear
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from aviary.config.schema import ModelInit
from aviary.errors import SetupError
from aviary.kernels.quantize import GROUP
from aviary.machine import available_memory, format_bytes
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.pretrained.loading import load_pretrained
from aviary.modeling.shapes import ModelSpec
from aviary.modeling.sharding import Place, plan_shard
from aviary.modeling.sizes import weight_bytes
from aviary.modeling.spec import NotNative, read_spec


def check_source(checkpoint: Checkpoint, tokens: int) -> ModelSpec:
    """Return the model's spec, or raise SetupError if GPTQ calibration on `tokens` tokens cannot be run.

    It refuses quantized, MoE and unsupported models, and too little memory. Only the config is read.
    """
    if checkpoint.quantization:
        raise SetupError("The checkpoint is quantized already. Start from the original one.")
    try:
        spec = read_spec(checkpoint)
    except NotNative as error:
        raise SetupError(f"Only the native families can be quantized, and {error}.") from None
    is_encoder = checkpoint.is_embedding_model or checkpoint.is_classifier
    if is_encoder or spec.has_experts or spec.family.transposed:
        raise SetupError(
            "Embedders, rerankers, mixtures of experts and GPT-2 cannot be calibrated. "
            "Serve it with --quantize, which needs no text."
        )
    widest = max(4 * spec.hidden_size, *(layer.mlp_size for layer in spec.layers))
    # The output, four activations of two bytes each, and six float32 matrices while a Hessian is factored.
    output = weight_bytes(spec, plan_shard(spec, Place()), ModelInit(quantize="int4"))
    if (needed := output + 8 * tokens * widest + 24 * widest**2) > (available := available_memory()):
        raise SetupError(
            f"Calibrating needs about {format_bytes(needed)} of memory, "
            f"and {format_bytes(available)} is free. Lower --tokens, or use a larger machine."
        )
    return spec


def load_decoder(checkpoint: Checkpoint) -> Any:
    """Load the checkpoint with transformers, and return its language model without the output head."""
    has_vision = "vision_config" in checkpoint.settings("config.json")
    auto = AutoModelForImageTextToText if has_vision else AutoModelForCausalLM
    model = load_pretrained(auto, checkpoint.folder, "auto", trust_remote_code=False)
    return model.get_decoder() if has_vision else model.base_model


def find_projections(checkpoint: Checkpoint, spec: ModelSpec, decoder: Any) -> dict[str, Linear]:
    """Return the decoder's linear layers that GPTQ will quantize, by checkpoint name.

    Their input size must be a multiple of the group size. Raise SetupError if there are none.
    """
    root = spec.family.root_in(names := checkpoint.tensors.shapes)
    found = {
        root + name: module
        for name, module in decoder.layers.named_modules(prefix="layers")
        if isinstance(module, Linear) and not module.in_features % GROUP and f"{root}{name}.weight" in names
    }
    if not found:
        raise SetupError(
            f"No matrix has a multiple of {GROUP} inputs. Serve it with --quantize int4 instead."
        )
    return found
