"""One decoder layer: a token mixer (attention or a recurrence), and then an MLP or experts."""

import torch

from aviary.modeling.layers.attention import SelfAttention
from aviary.modeling.layers.convolution import ShortConvolution
from aviary.modeling.layers.feed_forward import Mixture, Mlp
from aviary.modeling.layers.latent import LatentAttention
from aviary.modeling.layers.recurrent import RecurrentMixer
from aviary.modeling.reader import Reader, whole
from aviary.modeling.recorder import LayerCache, Recorder
from aviary.modeling.shapes import AttentionSpec, LatentSpec, RecurrentSpec


class Layer:
    """One rank's shard of a decoder layer, with its norms."""

    def __init__(self, reader: Reader, prefix: str, index: int, *, int8_cache: bool) -> None:
        """Load layer `index`, whose tensor names begin with `prefix`. `int8_cache` quantizes its KV cache."""
        spec, family, shape = reader.spec, reader.spec.family, reader.spec.layers[index]
        self.mixer: SelfAttention | LatentAttention | RecurrentMixer | ShortConvolution | None = None
        match shape.mixer:
            case AttentionSpec():
                self.mixer = SelfAttention(reader, prefix, shape.mixer, int8_cache=int8_cache)
            case LatentSpec():
                self.mixer = LatentAttention(reader, prefix, shape.mixer)
            case RecurrentSpec(kind="convolution"):
                self.mixer = ShortConvolution(reader, prefix, shape.mixer)
            case RecurrentSpec():
                self.mixer = RecurrentMixer(reader, prefix, shape.mixer)
        self._mlp: Mlp | Mixture | None = None
        if shape.experts:
            self._mlp = Mixture(reader, prefix, shape.experts, shape.mlp_size)
        elif shape.mlp_size:
            self._mlp = Mlp(
                reader, [prefix + name for name in family.up], prefix + family.down, shape.mlp_size
            )
        if self.mixer:
            self._mixer_norm = reader.norm(prefix + family.attention_norm)
        if self._mlp:
            self._mlp_norm = reader.norm(prefix + family.mlp_norm)
        self._result_norms = [
            reader.norm(prefix + name)._replace(epsilon=spec.result_norm_epsilon) if name else None
            for name in family.result_norms or ("", "")
        ]
        self._factor = float(reader.vector(prefix + family.layer_factor, 1)) if family.layer_factor else 1.0
        self._index, self._own_input = index, None
        if size := spec.layer_input_size:
            self._own_input = (
                reader.column_parallel(whole(prefix + "per_layer_input_gate", size)),
                reader.column_parallel(whole(prefix + "per_layer_projection", spec.hidden_size), inputs=size),
                reader.norm(prefix + "post_per_layer_input_norm"),
            )

    @property
    def state_bytes(self) -> int:
        """The bytes of one sequence's state in a recurrent or convolution layer, or 0 in any other."""
        return self.mixer.cache_bytes if isinstance(self.mixer, RecurrentMixer | ShortConvolution) else 0

    def record(self, recorder: Recorder, cache: LayerCache | None, inputs: torch.Tensor | None) -> None:
        """Add this decoder layer's attention or recurrence, MLP and residual sums to the forward pass.

        `inputs` holds the per-layer embeddings, in a model that has them.
        """
        program, spec, hidden, mlp = recorder.program, recorder.spec, recorder.hidden, self._mlp
        (after_mixer, after_mlp), factor = self._result_norms, 1 if self._own_input else self._factor
        mixed = self.mixer.record(recorder, self._mixer_norm, cache) if self.mixer and cache else None
        # After the last layer's attention, only the rows that need logits matter.
        if self._index == len(spec.layers) - 1 and not recorder.keeps_all_rows:
            program.keep_output_rows(*(rows for rows in (hidden, mixed, inputs) if rows is not None))
        early = mlp.activate(recorder, self._mlp_norm) if spec.parallel and isinstance(mlp, Mlp) else None
        if self.mixer and mixed is not None:
            recorder.add_projection(mixed, self.mixer.out, after_mixer)
        if isinstance(mlp, Mixture):
            program.add(mlp.record(recorder, self._mlp_norm), hidden, norm=after_mlp, factor=factor)
        elif mlp:
            activated = mlp.activate(recorder, self._mlp_norm) if early is None else early
            recorder.add_projection(activated, mlp.down, after_mlp, factor)
        if self._own_input and inputs is not None:
            (gate, projection, norm), size = self._own_input, spec.layer_input_size
            own = recorder.picked("layer input", inputs, self._index * size + torch.arange(size))
            program.gate(own, recorder.projected("gate", hidden, gate), spec.activation)
            program.add(recorder.projected("result", own, projection), hidden, norm=norm, factor=self._factor)
