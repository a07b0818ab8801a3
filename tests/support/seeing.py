"""Tiny models that see, and pictures for them."""

import base64
import io
import json

import numpy as np
import torch
import transformers
from PIL import Image

from aviary.modeling.families.table import WRAPPERS
from tests.support.checkpoints import make_tiny, perturb
from tests.support.families import VARIANTS

# The shape of the language model in each.
WRAPPED = {
    "gemma3": "gemma3",
    "gemma4": "gemma4_shared",
    "idefics3": "llama-tied",
    "kimi_k25": "deepseek_v3",
    "llama4": "llama4",
    "mistral3": "ministral3",
    "qwen2_vl": "qwen2-yarn",
    "qwen2_5_vl": "qwen2-yarn",
    "qwen3_5": "qwen3_5",
    "qwen3_5_moe": "qwen3_5_moe",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe-normalized",
}
_ADDED = [
    "<image>",
    "<begin>",
    "<end>",
    "[IMG_BREAK]",
    "[IMG_END]",
    "<fake_token_around_image>",
    "<global-img>",
]
_QWEN = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 2048}}
# Each one's image processor, its settings, and what its template writes for an image.
PROCESSORS = {
    "gemma3": ("Gemma3", {"size": {"height": 32, "width": 32}}, "<begin>"),
    "gemma4": ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70, "pooling_kernel_size": 2}, "<image>"),
    "idefics3": (
        "Idefics3",
        {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
        "<image>",
    ),
    "mistral3": (
        "Pixtral",
        {"size": {"longest_edge": 32}, "patch_size": {"height": 4, "width": 4}},
        "<image>",
    ),
} | {name: ("Qwen2VL", _QWEN, "<begin><image><end>") for name in WRAPPED if name.startswith("qwen")}
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}"
    "{% endif %}<|eot|>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def make_seeing(folder, name, *, has_processor=True):
    """Returns transformers' own model."""
    kind, settings, placeholder = PROCESSORS.get(name, ("", {}, ""))
    make_tiny(
        folder, template=_TEMPLATE.replace("IMAGE", placeholder), added=_ADDED, **VARIANTS[WRAPPED[name]]
    )
    text = json.loads((folder / "config.json").read_text()) | {"pad_token_id": 0}
    text["model_type"] = "ministral3" if name == "mistral3" else WRAPPERS[name]
    if name.startswith("qwen"):
        turned = int(text.get("head_dim", 16) * text["rope_parameters"].get("partial_rotary_factor", 1)) // 2
        text["rope_parameters"]["mrope_section"] = [turned - 2 * (turned // 3), turned // 3, turned // 3]
    if name == "gemma4":
        text |= {"vocab_size_per_layer_input": text["vocab_size"], "use_bidirectional_attention": "vision"}
    vision = dict.fromkeys(
        (
            "hidden_size",
            "intermediate_size",
            "embed_dim",
            "vision_output_dim",
            "projector_input_dim",
            "projector_output_dim",
        ),
        16,
    )
    vision |= dict.fromkeys(
        ("num_hidden_layers", "depth", "num_attention_heads", "num_heads", "num_key_value_heads"), 2
    )
    vision |= {
        "patch_size": 4,
        "image_size": 32,
        "head_dim": 8,
        "pooling_kernel_size": 2,
        "out_hidden_size": 96,
        "initializer_range": 0.3,
    }
    vision |= {"deepstack_visual_indexes": [0, 1]} if name.startswith("qwen3_vl") else {}
    vision |= {"hidden_size": 96} if name == "qwen2_vl" else {}
    image, begin, end = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(_ADDED[:3])
    tokens = {
        "image_token_id": image,
        "boi_token_id": begin,
        "eoi_token_id": end,
        "vision_start_token_id": begin,
        "vision_end_token_id": end,
    }
    config = transformers.AutoConfig.for_model(
        name,
        text_config=text,
        vision_config=vision,
        tie_word_embeddings=text["tie_word_embeddings"],
        mm_tokens_per_image=16,
        **tokens,
    )
    torch.manual_seed(0)
    perturb(model := transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval())
    model.save_pretrained(folder)
    if has_processor:
        getattr(transformers, f"{kind}ImageProcessorPil")(**settings).save_pretrained(folder)
    return model.requires_grad_(False)


def picture(seed, size=(48, 32)):
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(content):
    return "data:image/png;base64," + base64.b64encode(content).decode()


def asking(*sources, text="What is this?", **options):
    """A user's message, with pictures, their files or their URLs."""
    files = (saved(each) if isinstance(each, Image.Image) else each for each in sources)
    parts = [
        {
            "type": "image_url",
            "image_url": {"url": each if isinstance(each, str) else data_url(each)} | options,
        }
        for each in files
    ]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}
