"""Whole models on the Triton kernels, against transformers."""

import shutil

import pytest
import torch
import transformers

from aviary.kernels.interface import BatchLimits
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.encoders.bert import BertEncoder
from aviary.modeling.encoders.packing import Text
from tests.gpu.conftest import HAS_GPU, assert_near, triton_kernels
from tests.support.adapters import make_adapter, peft_logits
from tests.support.checkpoints import perturb
from tests.support.engines import all_logits, reference_logits
from tests.support.families import CLASSIC, RECENT, TOKENS, take_every_choice
from tests.support.prequantized import make_prequantized

TEXT = TOKENS if HAS_GPU else TOKENS[:11]  # The interpreter is slow.


@pytest.mark.parametrize("name", CLASSIC if HAS_GPU else ["gemma3", "gpt2"])
def test_each_family_matches(variant, tmp_path, dtype, name):
    folder = variant(name)
    if dtype != torch.float32:  # Rounding could change a route.
        folder = take_every_choice(shutil.copytree(folder, tmp_path / name))
    logits = all_logits(folder, triton_kernels(dtype), TEXT, chunk=min(33, len(TEXT)))
    assert_near(logits, reference_logits(folder, TEXT), dtype, slack=4)


@pytest.mark.slow
@pytest.mark.parametrize("name", RECENT)
def test_each_recent_family_matches_on_every_row(variant, name):
    logits = all_logits(variant(name), triton_kernels(torch.float32), TEXT, chunk=len(TEXT) - 2)
    assert_near(logits, reference_logits(variant(name), TEXT), torch.float32)


def test_an_adapter_on_a_reordered_gptq_checkpoint_matches_peft(tmp_path, dtype):
    quantized, restored = make_prequantized(tmp_path, "gptq", act_order=True, num_hidden_layers=1)
    adapter = make_adapter(tmp_path / "adapter", restored)
    logits = all_logits(quantized, triton_kernels(dtype), TEXT, adapters=[adapter], adapter=0)
    assert_near(logits, peft_logits(restored, adapter, TEXT), dtype, slack=4)


def test_an_encoder_sees_all_of_its_own_text_and_none_of_the_next(tmp_path):
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    torch.manual_seed(0)
    perturb(model := transformers.BertModel(transformers.BertConfig(vocab_size=64, **shape)).eval())
    model.save_pretrained(tmp_path)
    encoder = BertEncoder(Checkpoint(tmp_path), triton_kernels(torch.float32), 16, BatchLimits(128, 2, 128))
    texts = [[at % 64 for at in range(70)], [5, 9, 2]]
    for text, states in zip(texts, encoder.encode(list(map(Text, texts))), strict=True):
        assert_near(states, model(torch.tensor([text])).last_hidden_state[0].detach(), torch.float32)
