"""Cuts a request's answers to what its key's budget can pay for."""

from dataclasses import replace

from aviary.engine.request import Prepared, Request
from aviary.errors import BudgetSpent

BUDGET_WARNING = "An answer ends where the key's budget for the month does, with the finish reason length."


def fit_allowances(request: Request, prepared: Prepared) -> Prepared:
    """Return `prepared` with `max_tokens` cut to what the API key's budget can pay for, and a warning if so.

    Raise BudgetSpent if it cannot pay for the prompts and one token of each answer.
    """
    if not request.allowances or request.task == "transcribe":
        return prepared
    is_generating = request.task == "generate"
    sequences = len(request.prompts) * max(request.choices, request.beam_width) * is_generating
    affordable = longest = max(job.sampling.max_tokens for job in prepared.jobs)
    for amount, per_prompt_token, per_output_token in request.allowances:
        left, per_step = amount - prepared.prompt_tokens * per_prompt_token, sequences * per_output_token
        if left < per_step:
            raise BudgetSpent(
                "This request needs more than is left of the key's budget for the month, which ends in UTC.",
                headers={"x-should-retry": "false"},
            )
        affordable = min(affordable, left // per_step) if per_step else affordable
    if affordable == longest:
        return prepared
    jobs = []
    for job in prepared.jobs:
        sampling = job.sampling
        min_tokens, max_tokens = min(sampling.min_tokens, affordable), min(sampling.max_tokens, affordable)
        jobs.append(replace(job, sampling=replace(sampling, min_tokens=min_tokens, max_tokens=max_tokens)))
    return replace(prepared, jobs=tuple(jobs), warnings=(*prepared.warnings, BUDGET_WARNING))
