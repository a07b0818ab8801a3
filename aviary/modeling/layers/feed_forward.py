"""MLPs, and mixtures of experts."""

from collections.abc import Sequence
from typing import Any

import torch

from aviary.errors import SetupError
from aviary.kernels.interface import Activation, Norm, Routing, Swiglu
from aviary.modeling.families.family import Experts
from aviary.modeling.reader import Reader, rows_of, side_by_side, whole
from aviary.modeling.recorder import Recorder
from aviary.modeling.shapes import ExpertsSpec, ModelSpec
from aviary.modeling.tensors import OutputRows


def _activation(spec: ModelSpec) -> Activation:
    """Return the MLP's activation: a clamped SwiGLU if the model has one, or else the named function."""
    return Swiglu(*spec.swiglu) if spec.swiglu else spec.activation


def _up_parts(names: Sequence[str], size: int, held: range, spec: ModelSpec) -> list[OutputRows]:
    """Return which weight rows to load of an MLP's gate and up `names`, for `held` of its `size` channels."""
    count = 1 + spec.family.gated
    return side_by_side(names, [size] * count, [rows_of(held)] * count)


class Mlp:
    """One rank's shard of a dense MLP."""

    def __init__(self, reader: Reader, up: Sequence[str], down: str, size: int) -> None:
        """Load the modules named `up` and `down`, of an MLP with `size` intermediate channels."""
        self._held = held = reader.shard.mlp(size)
        self._up = reader.column_parallel(
            *_up_parts(up, size, held, reader.spec), gated=reader.spec.family.gated
        )
        self.down = reader.row_parallel(down, size, held)

    def activate(self, recorder: Recorder, norm: Norm) -> torch.Tensor:
        """Record the norm, the up projection and the activation. Return the down projection's input."""
        activated = recorder.buffer("activated", len(self._held))
        recorder.project(
            recorder.hidden, self._up, activated, norm=norm, activation=_activation(recorder.spec)
        )
        return activated


class Mixture:
    """A mixture-of-experts layer: the router, this rank's experts, and any shared expert."""

    def __init__(self, reader: Reader, prefix: str, shape: ExpertsSpec, shared_size: int) -> None:
        """Load the router, this rank's experts and any shared expert, from the tensors under `prefix`.

        `shared_size` is the shared expert's intermediate size, or 0 for none.
        """
        spec, names, pack = reader.spec, reader.spec.family.experts, reader.kernels.pack
        assert names
        self._shape, self._names, hidden = shape, names, spec.hidden_size
        self._own, held = reader.shard.experts(shape.number, shape.size)
        self._experts = [
            self._read_expert(reader, prefix + names.module, number, held) for number in self._own
        ]
        others = set(range(shape.number)).difference(self._own)
        reader.left_to_others |= {f"{prefix}{names.module}.{number}" for number in others}
        router = [whole(prefix + names.router, shape.number)]
        # The router is never quantized: it is small, and choosing a wrong expert is costly.
        self._router = pack(reader.plain(router, hidden), reader.bias(router))
        self._biases = reader.vector(prefix + names.biases, shape.number) if names.biases else None
        self._gains = None if shape.scale == 1 else torch.full((shape.number,), float(shape.scale))
        self._shared = self._shared_gate = self._latent = self._norms = None
        if shared_size and spec.family.shared_expert:
            up, down = spec.family.shared_expert
            self._shared = Mlp(reader, [prefix + name for name in up], prefix + down, shared_size)
        if names.shared_gate:
            self._shared_gate = pack(reader.plain([whole(prefix + names.shared_gate, 1)], hidden))
        if names.latent and shape.is_latent:
            into, back = (prefix + name for name in names.latent)
            self._latent = (
                reader.column_parallel(whole(into, shape.width)),
                reader.row_parallel(back, shape.width, reader.shard.mlp(shape.width)),
            )
            self._latent_columns = rows_of(reader.shard.mlp(shape.width))
        if names.norms:
            for_router = Norm(
                reader.vector(prefix + "router.scale", hidden) * hidden**-0.5, spec.norm_epsilon
            )
            self._norms = [for_router, *(reader.norm(prefix + name) for name in names.norms)]
            self._gains = reader.vector(prefix + "router.per_expert_scale", shape.number)

    def _read_expert(self, reader: Reader, module: str, number: int, held: range) -> tuple[Any, Any]:
        """Load and pack one expert's up and down matrices, for the intermediate channels `held`."""
        shape, spec = self._shape, reader.spec
        up, down = _find_expert(reader, module, self._names, shape, number, held)
        (first, order), (second, other) = (
            reader.matrix(up, shape.width, range(shape.width)),
            reader.matrix([down], shape.size, held),
        )
        if order is not None or other is not None:
            raise SetupError(
                f"{reader.tensors.folder}: experts quantized with desc_act cannot be run. "
                "Use a checkpoint made without it."
            )
        bias = reader.bias([down])
        return (
            reader.kernels.pack(first, reader.bias(up), gated=spec.family.gated, bits=reader.bits),
            reader.kernels.pack(second, None if held.start else bias, bits=reader.bits),
        )

    def record(self, recorder: Recorder, norm: Norm) -> torch.Tensor:
        """Record the routed and the shared experts. Return the buffer of their sum over all ranks."""
        program, hidden, norms = recorder.program, recorder.hidden, self._norms
        result = self._record_experts(recorder, *(norms[:2] if norms else (norm, norm)))
        if self._shared:
            shared = recorder.projected("result", self._shared.activate(recorder, norm), self._shared.down)
            if self._shared_gate:
                program.linear(
                    hidden, self._shared_gate, gate := recorder.buffer("shared gate", 1), norm=norm
                )
                program.gate(shared, gate, "sigmoid")
            if norms:
                recorder.total(shared)
                recorder.total(result)
                program.normalize(shared, norms[2], shared.shape[1])
                program.add(result, shared, norm=norms[3])
                return shared
            program.add(shared, result)
        recorder.total(result)
        return result

    def _record_experts(self, recorder: Recorder, for_router: Norm, norm: Norm) -> torch.Tensor:
        """Record the router and this rank's routed experts, and return the buffer of their sum.

        `for_router` norms the router's input, and `norm` the experts'.
        """
        program, shape, names, hidden = recorder.program, self._shape, self._names, recorder.hidden
        program.linear(
            hidden,
            self._router,
            scores := recorder.buffer("scores", shape.number, precise=True),
            norm=for_router,
        )
        routing = Routing(
            *(scores, shape.chosen, shape.normalize, names.sigmoid, self._biases, self._gains),
            groups=shape.groups,
            kept_groups=shape.kept_groups,
            weighs_inputs=names.weighs_inputs,
            first=self._own.start,
        )
        if self._latent:
            inputs = recorder.projected("expert inputs", hidden, self._latent[0], norm)
        else:
            inputs = recorder.picked("expert inputs", hidden, torch.arange(shape.width))
            program.normalize(inputs, norm, shape.width)
        result = recorder.buffer("expert results", shape.width)
        program.mixture(inputs, self._experts, result, activation=_activation(recorder.spec), routing=routing)
        if not self._latent:
            return result
        recorder.total(result)
        return recorder.projected(
            "widened", recorder.picked("own latents", result, self._latent_columns), self._latent[1]
        )


def _find_expert(
    reader: Reader, module: str, names: Experts, shape: ExpertsSpec, number: int, held: range
) -> tuple[list[OutputRows], OutputRows]:
    """Return which weight rows to load for MoE expert `number`: its gate and up rows, and its down rows.

    `held` are this rank's intermediate channels. Experts may be stored one by one, or stacked in one tensor.
    """
    spec, shapes = reader.spec, reader.tensors.shapes
    stacked, down = (
        f"{module}.{'gate_' * spec.family.gated}up_proj",
        whole(f"{module}.down_proj", shape.width),
    )
    if stacked not in shapes and f"{stacked}_blocks" not in shapes:
        up = _up_parts([f"{module}.{number}.{name}" for name in names.up], shape.size, held, spec)
        return up, down._replace(module=f"{module}.{number}.{names.down}")
    [both] = _up_parts([stacked], shape.size, held, spec)
    if names.interleaved:
        both = both._replace(rows=torch.cat([2 * rows_of(held), 2 * rows_of(held) + 1]))
    # Families, and releases of one family, differ in whether stacked experts are transposed.
    transposed = [shapes.get(part.module, ())[2:] for part in (both, down)] == [
        (both.outputs,),
        (shape.width,),
    ]
    transposed &= not both.outputs == shape.size == shape.width
    return [both._replace(expert=number, transposed=transposed)], down._replace(
        expert=number, transposed=transposed
    )
