# mypy: disable-error-code="untyped-decorator"
"""The gated delta rule and Mamba-2, a token at a time. A state is [tap, channel], then [head, key, value]."""

import torch
import triton
import triton.language as tl

from aviary.kernels.gpu.staging import Staging
from aviary.kernels.interface import Recurrence

_CHANNELS, _VALUES = 256, 32  # How many each Triton program takes.


@triton.jit
def _convolve(
    x: tl.tensor,
    taps: tl.tensor,
    states: tl.tensor,
    sequence_count: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    STATE_FLOATS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATES: tl.constexpr,
) -> None:
    """Run one sequence's causal convolution in place, and load and save its inputs in `states`."""
    sequence, channels = tl.program_id(0), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    if sequence < tl.load(sequence_count):
        start, places, real = tl.load(starts + sequence), tl.arange(0, HEIGHT)[:, None], channels < CHANNELS
        source, held = tl.load(sources + start).to(tl.int64), (places < TAPS) & real
        # The last inputs, in a ring.
        seen = tl.load(
            states + source * STATE_FLOATS + places * CHANNELS + channels,
            real & (places < tl.where(source < 0, 0, TAPS - 1)),
            0,
        )
        bias = tl.load(taps + TAPS * CHANNELS + channels, real, 0)
        for row in range(start, tl.load(starts + sequence + 1)):
            tap = (places + TAPS - (row - start) % TAPS) % TAPS
            own = x + row * CHANNELS + channels
            seen = tl.where(tap == TAPS - 1, tl.load(own, real, 0).to(tl.float32), seen)
            total = (
                tl.sum(seen * tl.load(taps + tap * CHANNELS + channels, held, 0), 0, keep_dims=True) + bias
            )
            tl.debug_barrier()  # Other threads read what is now overwritten.
            tl.store(own, total * tl.sigmoid(total) if ACTIVATES else total, real)
            target = tl.load(targets + row).to(tl.int64)
            tl.store(
                states + target * STATE_FLOATS + (tap - 1) * CHANNELS + channels,
                seen,
                held & (tap > tl.where(target < 0, TAPS, 0)),
            )


@triton.jit
def _scan(
    x: tl.tensor,
    rates: tl.tensor,
    states: tl.tensor,
    decays: tl.tensor,
    rate_biases: tl.tensor,
    skips: tl.tensor,
    out: tl.tensor,
    sequence_count: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    STATE_FLOATS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Advance one head's state through a sequence: Mamba-2 with `skips`, or else the gated delta rule."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    if sequence < tl.load(sequence_count):
        keys, dims = tl.arange(0, HEIGHT)[:, None], tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)[None, :]
        cells, held = (
            states + (head * KEY_DIM + keys) * VALUE_DIM + dims,
            (keys < KEY_DIM) & (dims < VALUE_DIM),
        )
        start = tl.load(starts + sequence)
        source = tl.load(sources + start).to(tl.int64)
        state = tl.load(cells + source * STATE_FLOATS, held & (keys > tl.where(source < 0, KEY_DIM, -1)), 0)
        for row in range(start, tl.load(starts + sequence + 1)):
            own = x + row * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
            pair = own + head // (HEADS // KEY_HEADS) * KEY_DIM + keys
            query = tl.load(pair, keys < KEY_DIM, 0).to(tl.float32)
            key = tl.load(pair + KEY_HEADS * KEY_DIM, keys < KEY_DIM, 0).to(tl.float32)
            value = tl.load(own + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + dims, dims < VALUE_DIM, 0).to(
                tl.float32
            )
            given = rates + row * HEADS * (2 if skips is None else 1) + head
            raw = tl.load(given) + tl.load(rate_biases + head)
            rate = tl.maximum(raw, 0) + tl.log(1 + tl.exp(-tl.abs(raw)))
            state *= tl.exp(rate * tl.load(decays + head))
            if skips is None:
                key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
                query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY_DIM)
                state += key * (
                    (value - tl.sum(state * key, 0, keep_dims=True)) * tl.sigmoid(tl.load(given + HEADS))
                )
                result = tl.sum(state * query, 0, keep_dims=True)
            else:
                state += key * (value * rate)
                result = tl.sum(state * query, 0, keep_dims=True) + value * tl.load(skips + head)
            tl.store(out + (row * HEADS + head) * VALUE_DIM + dims, result, dims < VALUE_DIM)
            target = tl.load(targets + row).to(tl.int64)
            if target >= 0:
                tl.store(cells + target * STATE_FLOATS, state, held)


def recur(
    x: torch.Tensor,
    rates: torch.Tensor,
    states: torch.Tensor,
    how: Recurrence,
    batch: Staging,
    out: torch.Tensor,
) -> None:
    """Run a recurrent layer: the causal convolution in place on `x`, then the state scan into `out`.

    Both update `states`. A layer with no heads has only the convolution.
    """
    (rows, channels), taps = x.shape, len(how.taps) - 1
    plan = (*(batch[name] for name in ("sequence_count", "starts", "sources", "targets")), states.stride(0))
    _convolve[rows, triton.cdiv(channels, _CHANNELS)](
        x, how.taps, states, *plan, channels, taps, triton.next_power_of_2(taps), _CHANNELS, how.heads > 0
    )
    if not how.heads:
        return
    _scan[rows, how.heads, triton.cdiv(how.value_dim, _VALUES)](
        *(x, rates, states[:, (taps - 1) * channels :], *how[5:], out, *plan, *how[:4]),
        *(triton.next_power_of_2(how.key_dim), _VALUES),
    )
