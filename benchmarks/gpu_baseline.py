"""A plain Llama decoder with a static cache, for torch.compile: the yardstick where vLLM is absent."""

import time

import torch
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu


class StaticDecoder(torch.nn.Module):
    """It takes its weights from a transformers model, with the projections of one input joined."""

    def __init__(self, model, sequences, positions):
        super().__init__()
        config, self.model = model.config, model
        self.heads = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
        like, attention = model.lm_head.weight, [layer.self_attn for layer in model.model.layers]
        self.qkv = [
            torch.cat([each.q_proj.weight, each.k_proj.weight, each.v_proj.weight]) for each in attention
        ]
        self.up = [
            torch.cat([layer.mlp.gate_proj.weight, layer.mlp.up_proj.weight]) for layer in model.model.layers
        ]
        shape = (sequences, config.num_key_value_heads, positions, config.head_dim)
        for index in range(2 * len(attention)):
            self.register_buffer(f"cache{index}", like.new_zeros(shape))
        self.places = torch.arange(positions, device=like.device)
        self.cos, self.sin = (each[0] for each in model.model.rotary_emb(like, self.places[None]))

    def forward(self, tokens, position):
        """One token for each sequence, all at one position. Returns their logits."""
        body, epsilon = self.model.model, self.model.config.rms_norm_eps
        hidden, seen = body.embed_tokens(tokens), (self.places <= position).view(1, 1, 1, -1)
        cos, sin = self.cos[position], self.sin[position]

        def normed(norm):
            return rms_norm(hidden, hidden.shape[1:], norm.weight, epsilon)

        def turned(vectors):
            low, high = vectors.chunk(2, -1)
            return vectors * cos + torch.cat([-high, low], -1) * sin

        for index, layer in enumerate(body.layers):
            vectors = linear(normed(layer.input_layernorm), self.qkv[index]).view(
                len(tokens), sum(self.heads), 1, -1
            )
            queries, key, value = vectors.split(self.heads, 1)
            keys, values = (getattr(self, f"cache{2 * index + kind}") for kind in (0, 1))
            keys[:, :, position], values[:, :, position] = turned(key), value
            # A KV head's queries stand in for the rows of a sequence, so that its keys are read once.
            grouped = turned(queries).view(len(tokens), self.heads[1], -1, keys.shape[3])
            hidden = hidden + layer.self_attn.o_proj(
                scaled_dot_product_attention(grouped, keys, values, seen).flatten(1)
            )
            gate, up = linear(normed(layer.post_attention_layernorm), self.up[index]).chunk(2, 1)
            hidden = hidden + layer.mlp.down_proj(silu(gate) * up)
        return self.model.lm_head(normed(body.norm))


@torch.no_grad()
def time_steps(model, sequences, length, steps):
    """Return the seconds of one step, with sampling at temperature 0.7 and no work on the host."""
    decoder = StaticDecoder(model, sequences, length + steps + 8)

    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def step(tokens, position):
        odds = (decoder(tokens, position).float() / 0.7).softmax(1)
        return (odds / torch.empty_like(odds).exponential_()).argmax(1)

    tokens = torch.ones(sequences, dtype=torch.long, device="cuda")
    position = torch.tensor([length - 3], device="cuda")
    for done in range(-3, steps):
        if done == 0:
            torch.cuda.synchronize()
            began = time.perf_counter()
        tokens, position = step(tokens, position).clone(), position + 1
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / steps
