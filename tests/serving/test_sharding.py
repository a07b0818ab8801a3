"""SmolLM2-135M, whose three KV heads do not divide by two, on two ranks."""

import pytest
import torch

from tests.support.engines import NATIVE, job, make_engine, model_file, run, tokenizer_of
from tests.support.service import Service

pytestmark = pytest.mark.slow

LAYOUTS = {"tensor": {"num_workers": 2}, "pipeline": {"num_workers": 2, "pipeline_stages": 2}}
PROMPTS = ["The capital of France is", "We counted the herons by the weir. " * 10]


@pytest.fixture(scope="module")
def service(tmp_path_factory, smol):
    models = [
        model_file(
            smol,
            f"{layout}-{dtype}",
            init={"dtype": dtype},
            scaling=scaling,
            policy={"max_batch_prefill_tokens": 64},
        )
        for layout, scaling in LAYOUTS.items()
        for dtype in ("float32", "bfloat16")
    ]
    with Service(tmp_path_factory.mktemp("sharding")) as service:
        yield service.start(*models)


def check_shares(service, model, whole, kernels):
    workers = service.replicas(model)[0]["workers"]
    assert [worker["kernels"] for worker in workers] == [kernels] * 2
    assert sum(worker["weight_bytes"] for worker in workers) == pytest.approx(whole, rel=0.01)
    assert max(worker["weight_bytes"] for worker in workers) < 0.62 * whole


def test_two_ranks_give_one_workers_greedy_tokens_in_float32(service, smol):
    single = make_engine(smol, init={"dtype": "float32"})
    expected = run(single, *(job(tokenizer_of(smol).encode(prompt), 24, temperature=0) for prompt in PROMPTS))
    for layout in LAYOUTS:
        answer = service.api(f"{layout}-float32").complete(
            PROMPTS, max_tokens=24, temperature=0, ignore_eos=True
        )
        assert [choice["text"] for choice in answer["choices"]] == [output.text for output in expected]
        check_shares(service, f"{layout}-float32", single.weight_bytes, "torch")


def test_two_ranks_give_one_workers_logprobs_on_the_native_kernels(service, smol):
    single, tokens = make_engine(smol), tokenizer_of(smol).encode(PROMPTS[1])[:100]
    [output] = run(single, job(tokens, 0, logprobs=0, prompt_logprobs=0))
    expected = torch.tensor([entry.logprob for entry in output.prompt_logprobs[1:]])
    for layout, tolerance in (("tensor", 0.1), ("pipeline", 0)):
        [choice] = service.api(f"{layout}-bfloat16").complete(tokens, max_tokens=0, echo=True, logprobs=0)[
            "choices"
        ]
        torch.testing.assert_close(
            torch.tensor(choice["logprobs"]["token_logprobs"][1:]), expected, atol=tolerance, rtol=0
        )
        check_shares(service, f"{layout}-bfloat16", single.weight_bytes, NATIVE[0])
