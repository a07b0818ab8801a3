"""Real checkpoints, and tiny ones with seeded random weights."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from aviary.config.schema import EngineConfig
from aviary.weights.fetch import fetch

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"

SPECIAL = [
    "<pad>",
    "<s>",
    "</s>",
    "<|turn|>",
    "<|spare|>",
    "<|eot|>",
    "<tool_call>",
    "</tool_call>",
    "<|x|>",
    "<|eom|>",
]
END_TOKENS = (2, 5, 9)  # The tokenizer names the first, and the generation config the others.

TEMPLATE = (
    "{{ bos_token }}{% if tools %}<|turn|>tools\n{{ tools | tojson }} Use <tool_call>.<|eot|>{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function.name }}"
    "{% for key, value in call.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}</tool_call>"
    "{% endfor %}<|eot|>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

_CORPUS = [
    "The heron stood in the shallow water and waited for the fish, while the owl slept in the old oak.",
    "A wren and a lark sang at dawn; the finch and the robin fed on seeds that the wind had shaken down.",
    '{"name": "feed", "arguments": {"seeds": 4, "true": false}}',
]


def download(repo):
    return fetch(EngineConfig(model_id=repo), weights=True)


def _byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=390, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return tokenizer


def _sentencepiece():
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(_CORPUS, trainers.BpeTrainer(vocab_size=160, show_progress=False))
    learnt = json.loads(learner.to_str())["model"]
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    vocab = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, list(map(tuple, learnt["merges"])), byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def perturb(model):
    """Biases, norms and some routers start as zeros and ones, which would hide mistakes."""
    import torch

    buffers = [
        each
        for name, each in model.named_buffers()
        if name.endswith(("correction_bias", "expert_bias", "layer_scalar"))
    ]
    for parameter in (*model.parameters(), *buffers):
        if parameter.ndim == 1 or not parameter.any():
            parameter.data += 0.1 * torch.randn_like(parameter)


def make_tiny(
    folder,
    *,
    seed=0,
    sentencepiece=False,
    template=TEMPLATE,
    model_type="llama",
    shard_size="1GB",
    added=(),
    **overrides,
):
    """An override of `...` leaves a setting to the family."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, PreTrainedTokenizerFast

    backend = _sentencepiece() if sentencepiece else _byte_level()
    backend.add_special_tokens(list(added))
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="<pad>"
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    shape = {
        "hidden_size": 96,
        "intermediate_size": 200,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "max_position_embeddings": 2048,
        "initializer_range": 0.1,  # At the default, greedy output is one token over and over.
    }
    torch.manual_seed(seed)
    shape = {key: value for key, value in (shape | overrides).items() if value is not ...}
    shape |= {
        "vocab_size": backend.get_vocab_size(),
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": None,
    }
    config = AutoConfig.for_model(
        model_type, **shape | {key: overrides[key] for key in overrides.keys() & shape}
    )
    model = (AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM).from_config(config)
    perturb(model)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size=shard_size)
    start = {"decoder_start_token_id": 0} if config.is_encoder_decoder else {}
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END_TOKENS[1:]} | start))
    return folder
