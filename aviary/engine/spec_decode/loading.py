"""Builds the proposer that `engine_config.speculation` asks for, or else the default one."""

from pathlib import Path

from aviary.config.schema import ModelConfig
from aviary.engine.core.drafting import Proposer
from aviary.engine.limits import resolve_limits
from aviary.engine.spec_decode.draft import DraftModelProposer
from aviary.engine.spec_decode.head import HeadProposer
from aviary.engine.spec_decode.lookup import LookupProposer
from aviary.kernels.native import NativeKernels
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.decoder import Decoder
from aviary.modeling.draft_heads import Eagle3Head, MultiTokenHead
from aviary.weights.fetch import fetch_draft


def load_proposer(config: ModelConfig, folder: Path, decoder: Decoder, rank: int = 0) -> Proposer | None:
    """Return the source of draft tokens for speculative decoding, or None if it is off or `rank` is not 0.

    The default is n-gram prompt lookup, on the native kernels only. Call this on every rank before the model
    is allocated, since a draft head makes it keep hidden states.
    """
    engine, kernels, spec = config.engine_config, decoder.kernels, decoder.spec
    if rank:
        if engine.speculation and engine.speculation.method == "mtp":
            # The head reads every row's last state, so all ranks must take every row through the last layer.
            decoder.taps = (len(spec.layers),)
        return None
    if not engine.speculation:
        # Only these kernels give a token the same logits with and without drafts.
        is_invariant = isinstance(kernels, NativeKernels)
        return LookupProposer() if is_invariant and engine.scheduler.prompt_lookup else None
    if engine.speculation.method == "ngram":
        return LookupProposer()
    limits = resolve_limits(config, spec.max_positions, usual=spec.usual_context)
    # A draft's precision cannot change an answer. The torch reference would only be slower with fewer bits.
    is_quantized = kernels.name != "torch"
    if engine.draft and engine.speculation.method == "draft":
        init = engine.draft.model_init_kwargs if is_quantized else None
        return DraftModelProposer(
            Decoder(fetch_draft(engine, weights=True), kernels, init), limits, spec.vocab_size
        )
    given = decoder, Checkpoint(folder), 8 if is_quantized else 16
    head = (
        Eagle3Head(*given, Checkpoint(fetch_draft(engine, weights=True)))
        if engine.draft
        else MultiTokenHead(*given)
    )
    return HeadProposer(decoder, head, limits)
