import random

import pytest
import torch
import transformers
from scipy.stats import chisquare

from aviary.kernels.interface import BatchLimits, Draw
from aviary.kernels.reference.kernels import ReferenceKernels

WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
}
SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0.6, "top_p": 0.9},
    {"temperature": 1.5, "top_k": 12},
    {"temperature": 1.0, "min_p": 0.1},
    {"temperature": 1.0, "typical_p": 0.6},
    {"temperature": 1.3, "top_k": 40, "top_p": 0.95, "min_p": 0.02, "typical_p": 0.9},
]


def sample(kernels, logits, settings, count):
    buffer, keys = kernels.new_program(BatchLimits(1, 1, 128)).buffer(len(logits)), random.Random(0)
    buffer[0] = logits
    fields = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "typical_p": 1.0} | settings
    return kernels.sample(
        buffer, [Draw(row=0, key=keys.getrandbits(64), **fields) for _ in range(count)]
    ).tolist()


@pytest.fixture
def logits():
    return 1.5 * torch.randn(101, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_draws_follow_transformers_distribution(native, logits, settings):
    scores = logits[None].double()
    for name, value in settings.items():
        scores = WARPERS[name](value)(None, scores)
    expected = scores[0].softmax(0) * 40_000
    counts = torch.bincount(torch.tensor(sample(native, logits, settings, 40_000)), minlength=len(logits))
    assert counts[expected == 0].sum() == 0
    assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.001


@pytest.mark.parametrize("settings", [*SETTINGS, {"temperature": 0.0}], ids=str)
def test_the_reference_draws_the_same_tokens(native, logits, settings):
    assert sample(native, logits, settings, 200) == sample(
        ReferenceKernels(torch.float32), logits, settings, 200
    )


def test_masked_tokens_are_never_drawn(native, logits):
    logits[1:-1] = -torch.inf
    assert set(sample(native, logits, {"temperature": 100.0}, 500)) == {0, 100}


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_broken_logits_still_give_a_token_of_the_vocabulary(native, value):
    for settings in SETTINGS:
        assert 0 <= sample(native, torch.full((33,), value), settings, 1)[0] < 33
