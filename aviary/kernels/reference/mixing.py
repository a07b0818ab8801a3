"""The reference token mixers: attention over a paged cache, and recurrent layers."""

from collections.abc import Iterator

import torch
from torch.nn import functional

from aviary.kernels.batch import BLOCK_TOKENS, Batch, blocks_for
from aviary.kernels.interface import Attention, Recurrence


class Pages:
    """One layer's cache, as [block, token, ...], for one batch."""

    def __init__(self, cache: torch.Tensor, batch: Batch, group: int) -> None:
        """View `cache` through the batch's slots and block tables for the layer group `group`."""
        self._cache, self._batch, self._group = cache, batch, group

    def write(self, entries: torch.Tensor) -> None:
        """Write the batch's KV vectors to their cache slots. In int8, each is followed by its scale."""
        slots, dtype = torch.from_numpy(self._batch.slots[self._group]).to(entries.device), self._cache.dtype
        if dtype == torch.int8:
            units = entries.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
            entries = torch.cat([(entries / units).round().to(dtype), units.view(dtype)], dim=-1)
        self._cache[slots // BLOCK_TOKENS, slots % BLOCK_TOKENS] = entries.to(dtype)

    def sequences(self, window: int = 0) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
        """Yield each sequence's slice of batch rows, its cached KV as float32, and query-to-key distances.

        A distance, [row, entry], is negative for a later token. `window` is the sliding window, or 0 for
        none.
        """
        batch, device = self._batch, self._cache.device
        for start, end, blocks in zip(
            batch.starts, batch.starts[1:], batch.block_tables[self._group], strict=False
        ):
            position, length = int(batch.positions[start]), int(batch.positions[end - 1]) + 1
            first = max(position + 1 - (window or length), 0)
            pages = self._cache[
                torch.from_numpy(blocks[first // BLOCK_TOKENS : blocks_for(length)]).to(device)
            ]
            entries = pages.flatten(0, 1)[first % BLOCK_TOKENS :][: length - first]
            if entries.dtype == torch.int8:
                entries = entries[..., :-4] * entries[..., -4:].contiguous().view(torch.float32)
            seen = torch.arange(first, length, device=device)
            yield slice(start, end), entries.float(), seen[position - first :, None] - seen


def attend(
    queries: torch.Tensor,
    positions: torch.Tensor,
    entries: torch.Tensor,
    ages: torch.Tensor,
    style: Attention,
) -> torch.Tensor:
    """Compute one sequence's attention over `entries`, its keys and values, within the sliding window.

    `ages` is each entry's distance from each query. There is no causal mask: the caller hides a later token
    by giving it a huge age.
    """
    keys, values = entries.permute(1, 2, 0, 3)[:, :, None]
    scores = queries.transpose(0, 1).unflatten(0, (len(keys), -1)) @ keys.mT * style.scale
    if style.softcap:
        scores = (scores / style.softcap).tanh() * style.softcap
    reach = positions[:, None] % style.window + 1 if style.chunked else style.window or len(entries)
    scores.masked_fill_(ages >= reach, -torch.inf)
    attended: torch.Tensor = scores.softmax(-1) @ values
    if style.sinks is not None:
        attended *= (scores.logsumexp(-1, keepdim=True) - style.sinks.view(len(keys), -1, 1, 1)).sigmoid()
    return attended.flatten(0, 1).transpose(0, 1).flatten(1)


def recur(
    x: torch.Tensor,
    rates: torch.Tensor,
    states: torch.Tensor,
    how: Recurrence,
    source: int,
    targets: list[int],
) -> torch.Tensor:
    """Run a recurrent layer over one sequence's rows from the state slot `source`, and return its output.

    The state after each row is saved in that row's slot in `targets`. -1 is no slot: a zero state to begin
    with, or none saved.
    """
    past, shape = len(how.taps) - 2, (how.heads, how.key_dim, how.value_dim)
    sizes = [past * x.shape[1], how.heads * how.key_dim * how.value_dim]
    before, state = (states[source, : sum(sizes)].clone() if source >= 0 else x.new_zeros(sum(sizes))).split(
        sizes
    )
    seen, state = torch.cat([before.view(past, -1), x]), state.view(shape)
    mixed: torch.Tensor = (seen.unfold(0, past + 1, 1) * how.taps[:-1].T).sum(2) + how.taps[-1]
    if not how.heads:
        for row, target in enumerate(targets):
            if target >= 0:
                states[target, : sizes[0]] = seen[row + 1 :][:past].flatten()
        return mixed
    mixed = functional.silu(mixed)
    pairs, values = mixed.tensor_split([2 * how.key_heads * how.key_dim], dim=1)
    pairs = pairs.unflatten(1, (2, how.key_heads, -1)).repeat_interleave(how.heads // how.key_heads, dim=2)
    values = values.reshape(len(x), how.heads, -1)
    gains = functional.softplus(rates[:, : how.heads] + how.rate_biases)
    decays = (gains * how.decays).exp()
    if how.skips is None:
        pairs, gains = (
            pairs * (pairs.square().sum(3, keepdim=True) + 1e-6).rsqrt(),
            rates[:, how.heads :].sigmoid(),
        )
    results: torch.Tensor = torch.empty_like(values)
    for row, (query, key) in enumerate(pairs):
        state = state * decays[row, :, None, None]
        change = values[row, :, None] - (key[:, None] @ state if how.skips is None else 0)
        state = state + key[..., None] * change * gains[row, :, None, None]
        results[row] = (query[:, None] @ state)[:, 0]
        if targets[row] >= 0:
            states[targets[row], : sum(sizes)] = torch.cat(
                [seen[row + 1 :][:past].flatten(), state.flatten()]
            )
    return (
        results * how.key_dim**-0.5 if how.skips is None else results + values * how.skips[:, None]
    ).flatten(1)
