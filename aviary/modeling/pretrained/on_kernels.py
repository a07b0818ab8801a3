"""Moves a transformers model's matrices and experts to the CPU kernels. The rest of it runs in float32."""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import nn

from aviary.kernels.interface import Kernels
from aviary.modeling.pretrained.matrices import KernelWeight, PackedMatrix, Products


def move_matrices_to_kernels(model: Any, kernels: Kernels[Any]) -> None:
    """Pack a model's Linear, Embedding and expert weights, and make its other tensors float32, in place."""
    products, packed = Products(kernels), dict[torch.Tensor, KernelWeight]()
    for module in list(model.modules()):
        if type(module).__name__ == "FalconLinear":  # It spells out `linear` with a transpose.
            module.__class__ = nn.Linear
        if _has_plain_matrix(module) and module.weight not in packed:
            packed[module.weight] = KernelWeight(PackedMatrix(products, module.weight))
            module.weight.data = torch.empty(0)  # Or the model would be in memory twice.
        elif _has_standard_experts(module):
            module.on_kernels = _Experts(module, products)
            module.forward = module.on_kernels.forward
    for module in model.modules():  # Any module may hold a tied weight.
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter in packed:
                setattr(module, name, packed[parameter])
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() and not isinstance(tensor, KernelWeight):
            tensor.data = tensor.data.float()


def _has_plain_matrix(module: nn.Module) -> bool:
    """Return whether a module is a Linear, or an Embedding that returns its rows as they are."""
    return isinstance(module, nn.Linear) or (isinstance(module, nn.Embedding) and module.max_norm is None)


def _has_standard_experts(module: nn.Module) -> bool:
    """Return whether a module holds stacked experts behind transformers' interface for them."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


class _Experts(nn.Module):
    """The `forward` of a transformers experts module, with each expert's two products on the kernels."""

    def __init__(self, experts: Any, products: Products) -> None:
        """Pack the stacked weights of the module `experts`, and delete them from it."""
        super().__init__()
        self._activate = experts._apply_gate if experts.has_gate else experts.act_fn
        has_norm = getattr(experts, "has_post_expert_norm", False)
        self._normalize = experts._apply_post_expert_norm if has_norm else None
        self._up = _Projection(experts, "gate_up_proj" if experts.has_gate else "up_proj", products)
        self._down = _Projection(experts, "down_proj", products)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        """Return each row's weighted sum over the experts that the router chose for it."""
        tokens, chosen = top_k_index.shape
        numbers, order = top_k_index.flatten().sort(stable=True)
        results = self._down(self._activate(self._up(hidden_states[order // chosen], numbers)), numbers)
        if self._normalize:
            results = self._normalize(results, numbers)
        by_token: torch.Tensor = results[order.argsort()].view(tokens, chosen, -1)
        return (by_token * top_k_weights[..., None]).sum(1)


class _Projection(nn.Module):
    """One projection of all of a layer's experts."""

    def __init__(self, experts: Any, name: str, products: Products) -> None:
        """Pack each matrix of the stacked parameter `name` of `experts`, and delete that parameter."""
        super().__init__()
        stack = getattr(experts, name)
        self._matrices = [
            PackedMatrix(products, each) for each in (stack.mT if experts.is_transposed else stack)
        ]
        self._weights = nn.ParameterList(
            map(KernelWeight, self._matrices)
        )  # For counting the model's memory.
        self._biases = getattr(experts, f"{name}_bias") if experts.has_bias else None
        delattr(experts, name)

    def forward(self, x: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        """Multiply each row of `x` by the matrix of its expert in `numbers`, which must be sorted."""
        rows, out = x.numpy(), np.empty((len(x), self._matrices[0].outputs), np.float32)
        used, counts = numbers.unique_consecutive(return_counts=True)
        bounds = pairwise(accumulate(counts.tolist(), initial=0))
        for number, (start, stop) in zip(used.tolist(), bounds, strict=True):
            self._matrices[number].multiply(rows[start:stop], out[start:stop])
        return (
            torch.from_numpy(out) if self._biases is None else torch.from_numpy(out) + self._biases[numbers]
        )
