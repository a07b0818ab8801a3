"""How well the default drafts foretell recorded answers, which no model of ours wrote. No model runs.

python benchmarks/draft_acceptance.py HuggingFaceTB/SmolLM2-135M-Instruct TRACE_FOLDER
"""

import argparse
from itertools import accumulate, takewhile
from operator import eq, mul
from pathlib import Path

from aviary.bench.traces import read_traces
from aviary.config.loader import load_models
from aviary.engine.core.drafting import Offer, allocate_draft_tokens
from aviary.engine.inputs.tokenizer import ModelTokenizer
from aviary.engine.request import Conversation
from aviary.engine.spec_decode.lookup import EarlierAnswers, Lookup, LookupProposer
from aviary.weights.fetch import fetch


def follow(turns, row_cost):
    """Return the steps, the draft tokens and the accepted ones, if a row costs that part of a step."""
    answers, steps, drafted, accepted = EarlierAnswers(), 0, 0, 0
    for prompt, answer in turns:
        lookup, whole, known = Lookup(prompt, (), "", answers), prompt + answer, len(prompt) + 1
        while known < len(whole):
            lookup.catch_up(whole[:known])
            offer = Offer(accumulate(lookup.odds(), mul), row_cost)
            drafts = lookup.following(*allocate_draft_tokens([offer], 1, LookupProposer.max_drafts, 0))
            hits = sum(takewhile(bool, map(eq, drafts, whole[known:-1])))
            steps, drafted, accepted, known = (
                steps + 1,
                drafted + len(drafts),
                accepted + hits,
                known + hits + 1,
            )
        lookup.catch_up(whole)
        lookup.index_answer()
    return steps, drafted, accepted


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="for its tokenizer and chat template")
    parser.add_argument("traces", type=Path, nargs="+", help="with text")
    args = parser.parse_args()
    [config] = load_models([args.model])
    tokenizer = ModelTokenizer(fetch(config.engine_config, weights=False))
    turns = [
        (
            tokenizer.tokenize(Conversation(messages=turn.prompt), add_special_tokens=False),
            tokenizer.encode(turn.answer, add_special_tokens=False),
        )
        for conversation in read_traces(args.traces)
        for turn in conversation
    ]
    for row_cost in (0.02, 0.06, 0.2):
        steps, drafted, accepted = follow(turns, row_cost)
        tokens = steps + accepted
        print(
            f"A row at {row_cost:.0%} of a step: {accepted / drafted:.0%} of {drafted:,} drafts accepted, "
            f"{tokens / steps:.2f} tokens a step, {tokens / (steps + row_cost * drafted):.2f}x."
        )


if __name__ == "__main__":
    main()
