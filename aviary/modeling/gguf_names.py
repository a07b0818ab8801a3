"""Finds a family's tensors in a GGUF file, and says how llama.cpp's converter has changed each.

The names come from the family's own description, so a new family needs none here.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from aviary.modeling.families.family import Family
from aviary.modeling.formats.gguf_view import View
from aviary.modeling.shapes import AttentionSpec, LatentSpec, LayerSpec, ModelSpec, RecurrentSpec

# For these model types, the converter interleaves the two halves of each query and key head.
_ALTERNATED = ("llama", "mistral", "mixtral", "ministral3", "smollm3", "nemotron-nas", "muse_glimmer_text")
_ALTERNATED_TOO = "granite"  # It does so too for model types with this prefix.
# Vectors that hold settings, and the vision and audio tensors that Ollama keeps in the same file.
_NO_WEIGHTS = re.compile(r"rope_(freqs|factors_\w+)\.weight|(v|a|mm)\..*")
_FIXED_NAMES = {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
_RECURRENT_NAMES = {
    "attn_qkv": "in_proj_qkv",
    "attn_gate": "in_proj_z",
    "ssm_alpha": "in_proj_a",
    "ssm_beta": "in_proj_b",
    "ssm_ba": "in_proj_ba",
    "ssm_conv1d": "conv1d",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_dt.bias": "dt_bias",
    **{f"shortconv.{name}": name for name in ("conv", "in_proj", "out_proj")},
}


def rename_bits(spec: ModelSpec, bits: Mapping[str, float]) -> dict[str, float]:
    """Rekey a map of GGUF tensor name to bits per weight by Hugging Face names, without the root prefix.

    Expert 0 stands for all the experts of a layer.
    """
    named = ((name, count) for stored, count in bits.items() for name in name_modules(spec, stored))
    return {name.format(0).removeprefix(spec.family.roots[0]): count for name, count in named}


def name_modules(spec: ModelSpec, stored: str) -> list[str]:
    """Return the Hugging Face names of the GGUF tensor `stored`, with {} for an expert's number.

    A fused tensor has several, and an unknown one keeps its GGUF name.
    """
    family, root = spec.family, spec.family.roots[0]
    if in_layer := re.fullmatch(r"blk\.(\d+)\.(.+)", stored):
        index, own = int(in_layer[1]), in_layer[2]
        prefix, names = root + family.layer.format(index), _layer_names(family, _layer_of(spec, index))
        if index >= len(spec.layers):
            prefix, names = _draft_names(spec, names)
    else:
        prefix, own, names = "", stored, _end_names(family)
    module, _, field = own.rpartition(".")
    if own in names:
        return [prefix + name for name in names[own]]
    return [f"{prefix}{name}.{field}" for name in names[module]] if module in names else [stored]


def find_views(spec: ModelSpec, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, View]:
    """Map each Hugging Face tensor name to the GGUF tensor and rows that hold it, given the GGUF `shapes`.

    An unknown tensor keeps its GGUF name, so that loading later refuses it as unused.
    """
    views: dict[str, View] = {}
    for stored, shape in sorted(shapes.items()):  # A gate comes before its up, and keys before values.
        if _is_no_weight(spec, stored):
            continue
        for name, view in _views_of(spec, View(stored, shape), shapes):
            views[name] = replace(views[name], below=view) if name in views else view
    return views


def _is_no_weight(spec: ModelSpec, stored: str) -> bool:
    """Return whether to skip the GGUF tensor `stored`, because it is unused or is read as part of another.

    Examples are RoPE factors, vision tensors, unusable MTP layers and MLA's attn_k_b.
    """
    index = int(stored.split(".")[1]) if stored.startswith("blk.") else 0
    head, mixer = spec.family.draft_head, _layer_of(spec, index).mixer
    is_unusable_draft = index >= len(spec.layers) and not (head and len(head.layers) == 1)
    has_plain_norms = isinstance(mixer, AttentionSpec) and mixer.head_norms == "plain"
    return bool(
        _NO_WEIGHTS.fullmatch(stored)
        or is_unusable_draft
        or index > len(spec.layers)
        or re.search(r"attn_k_b|nextn\.(embed_tokens|shared_head_head)", stored)
        or (has_plain_norms and re.search("attn_[qk]_norm", stored))
    )


def _layer_of(spec: ModelSpec, index: int) -> LayerSpec:
    """Return a layer's spec. A draft layer, past the last, has that of the last attention layer."""
    if index < len(spec.layers):
        return spec.layers[index]
    return next(layer for layer in spec.layers[::-1] if isinstance(layer.mixer, AttentionSpec | LatentSpec))


def _end_names(family: Family) -> dict[str, tuple[str, ...]]:
    """Map GGUF's names for the embeddings, the final norm and the output head to Hugging Face's."""
    names = {
        "token_embd": family.embedding,
        "position_embd": family.positions,
        "output_norm": family.final_norm,
        "token_embd_norm": family.final_norm,
        "per_layer_token_embd": "embed_tokens_per_layer",
        "per_layer_model_proj": "per_layer_model_projection",
        "per_layer_proj_norm": "per_layer_projection_norm",
    }
    return {theirs: (family.roots[0] + ours,) for theirs, ours in names.items() if ours} | {
        "output": family.heads[:1]
    }


def _layer_names(family: Family, layer: LayerSpec) -> dict[str, tuple[str, ...]]:
    """Map GGUF's module names within a decoder layer to Hugging Face's. A fused one maps to several."""
    after_mixer, after_mlp = family.result_norms or (family.mlp_norm, None)
    names: dict[str, str | None] = {
        **_FIXED_NAMES,
        "attn_norm": family.attention_norm,
        "post_attention_norm": after_mixer,
        **dict(zip(("attn_q", "attn_k", "attn_v"), family.qkv, strict=False)),
        **dict(zip(("attn_q_norm", "attn_k_norm"), family.head_norms or (), strict=False)),
        "attn_v_b": _FIXED_NAMES["attn_kv_b"],
        "attn_gate": family.attention_gate and family.attention_gate.module,
        "attn_sinks.weight": family.sinks,
        "attn_output": family.attention_out,
        "ffn_norm": family.mlp_norm,
        **_mlp_names("ffn_{}", family.up, family.down),
        "post_ffw_norm": after_mlp,
        "layer_output_scale.weight": family.layer_factor,
    }
    several = {"attn_qkv": family.qkv}
    if experts := family.experts:
        own = [f"{experts.module}.{{}}.{name}" for name in (*experts.up, experts.down)]
        names |= _mlp_names("ffn_{}_exps", own[:-1], own[-1])
        several["ffn_gate_up_exps"] = tuple(own[:-1])
        names |= _mlp_names("ffn_{}_shexp", *family.shared_expert) if family.shared_expert else {}
        names |= {"ffn_gate_inp": experts.router, "ffn_gate_inp_shexp": experts.shared_gate}
        names |= dict(zip(("ffn_latent_down", "ffn_latent_up"), experts.latent or (), strict=False))
        norms = ("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
        names |= dict(zip(norms, experts.norms or (), strict=False)) | {"exp_probs_b.bias": experts.biases}
    if isinstance(mixer := layer.mixer, RecurrentSpec):
        names |= {theirs: family.recurrent + ours for theirs, ours in _RECURRENT_NAMES.items()}
        names["ssm_in"] = family.recurrent + ("in_proj" if mixer.kind == "mamba" else "in_proj_qkvz")
        several = {key: value for key, value in several.items() if key != "attn_qkv"}
        if mixer.kind == "delta":
            several["ssm_ba"] = (family.recurrent + "in_proj_b", family.recurrent + "in_proj_a")
    return {theirs: (ours,) for theirs, ours in names.items() if ours} | several


def _mlp_names(pattern: str, up: Any, down: str) -> dict[str, str | None]:
    """Map GGUF's gate, up and down names, made from `pattern` (such as "ffn_{}"), to Hugging Face's.

    `up` is the gate's and the up projection's names, or one name if they are fused.
    """
    return {pattern.format("gate"): up[0], pattern.format("up"): up[-1], pattern.format("down"): down}


def _draft_names(
    spec: ModelSpec, names: dict[str, tuple[str, ...]]
) -> tuple[str, dict[str, tuple[str, ...]]]:
    """Return ("", a map of the GGUF names in an MTP layer to full Hugging Face names).

    `names` is that map for an ordinary layer. The new map is empty if the family has no MTP head.
    """
    if not (head := spec.family.draft_head):
        return "", {}
    head = head.in_full(spec.family.roots[0], len(spec.layers))
    own = {"enorm": head.embedding_norm, "hnorm": head.state_norm, "eh_proj": head.join}
    own["shared_head_norm"] = head.final_norm
    in_layer = {theirs: tuple(head.layers[0] + name for name in ours) for theirs, ours in names.items()}
    return "", in_layer | {f"nextn.{theirs}": (ours,) for theirs, ours in own.items()}


def _views_of(
    spec: ModelSpec, whole: View, shapes: Mapping[str, tuple[int, ...]]
) -> Iterator[tuple[str, View]]:
    """Yield the Hugging Face name and the rows of each tensor within the GGUF tensor `whole`.

    Stacked experts and fused projections give several.
    """
    names, (*place, module) = (
        name_modules(spec, whole.source),
        whole.source.removesuffix(".weight").removesuffix(".bias").split(".", 2),
    )
    mixer = _layer_of(spec, int(place[1])).mixer if len(place) == 2 else None
    if "{}" in names[0]:
        experts, rows, *rest = whole.shape
        for expert in range(experts):
            for part, name in enumerate(names):
                first = expert * rows + part * rows // len(names)
                yield name.format(expert), View(whole.source, (rows // len(names), *rest), first=first)
    elif isinstance(mixer, AttentionSpec) and module in ("attn_q", "attn_k", "attn_qkv"):
        yield from zip(names, _attention_views(spec, mixer, whole, module, len(names)), strict=True)
    elif isinstance(mixer, RecurrentSpec) and module in (*_RECURRENT_NAMES, "ssm_dt"):
        yield from zip(names, _recurrent_views(spec, mixer, whole, module, len(names)), strict=True)
    elif module == "attn_v_b":
        keys = whole.source.replace("attn_v_b", "attn_k_b")
        (heads, values, rank), plain = whole.shape, shapes[keys][2]
        yield (
            names[0],
            View(whole.source, (heads * (plain + values), rank), latent_keys=View(keys, shapes[keys])),
        )
    elif module == "ffn_gate_inp_shexp":
        yield names[0], replace(whole, shape=(1, whole.shape[-1]))
    else:
        is_shifted = spec.family.norm_offset and module.endswith("norm") and "indexer" not in module
        is_shifted = is_shifted and (module != "output_norm" or spec.family.offsets_final_norm)
        yield names[0], replace(whole, change="add one" if is_shifted else None)


def _attention_views(
    spec: ModelSpec, shape: AttentionSpec, whole: View, module: str, count: int
) -> list[View]:
    """Split a GGUF Q, K or fused QKV tensor into `count` views that undo llama.cpp's reordering of rows."""
    rows, dim = np.arange(whole.shape[0]), shape.head_dim
    if spec.family.qkv_order == "by_head":
        return [replace(whole, rows=rows.reshape(3, shape.heads, dim).swapaxes(0, 1).ravel())]
    if spec.name in _ALTERNATED or spec.name.startswith(_ALTERNATED_TOO):
        turned = len(rows) - shape.kv_heads * dim * (module == "attn_qkv")
        rows[:turned] = rows[:turned].reshape(-1, dim // 2, 2).swapaxes(1, 2).ravel()
    keys = shape.kv_heads * dim
    parts = np.split(rows, [len(rows) - 2 * keys, len(rows) - keys]) if count == 3 else [rows]
    return [View(whole.source, (len(part), *whole.shape[1:]), part) for part in parts]


def _recurrent_views(
    spec: ModelSpec, shape: RecurrentSpec, whole: View, module: str, count: int
) -> list[View]:
    """Split a GGUF Mamba, delta rule or convolution tensor into `count` views in Hugging Face's layout."""
    if module in ("ssm_conv1d", "shortconv.conv") and len(whole.shape) == 2:
        whole = replace(whole, shape=(whole.shape[0], 1, whole.shape[1]))
    elif module in ("ssm_a", "ssm_d", "ssm_norm"):
        change: Any = "negative exponent" if module == "ssm_a" else None
        whole = replace(whole, shape=(int(np.prod(whole.shape)),), change=change)
    if count == 2:  # Qwen3-Next keeps each key head's gains, and then its rates.
        halves = np.arange(whole.shape[0]).reshape(shape.key_heads, 2, -1).swapaxes(0, 1).reshape(2, -1)
        return [View(whole.source, (len(half), *whole.shape[1:]), half) for half in halves]
    if not spec.name.startswith("qwen3_5") or module == "ssm_norm":
        return [whole]
    # The converter deals the value heads out to the key heads in turn, where we keep each one's together.
    width = shape.value_dim if module in ("attn_qkv", "attn_gate", "ssm_conv1d", "ssm_out") else 1
    values = np.arange(shape.heads * width).reshape(-1, shape.key_heads, width).swapaxes(0, 1).ravel()
    if module == "ssm_out":
        return [replace(whole, columns=values)]
    before = whole.shape[0] - len(values)
    return [replace(whole, rows=np.concatenate([np.arange(before), before + values]))]
