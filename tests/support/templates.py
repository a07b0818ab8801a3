"""Tiny checkpoints with other models' chat templates."""

import re

import pytest
from transformers import AutoTokenizer

from tests.support.checkpoints import make_tiny
from tests.support.paths import DATA

TEMPLATES = {path.stem: path.read_text() for path in sorted((DATA / "chat-templates").glob("*.jinja"))}
needs_templates = pytest.mark.skipif(not TEMPLATES, reason="needs chat-templates in TEST_DATA")

# What real tokenizers have as special tokens, and which of those end a turn.
_MARKERS = (
    r"<[|｜][^<>\s]+[|｜]>|\[/?[A-Z_]{4,}\]|<\|\w+>|<\w+\|>|</?think>|</?tool_call>|<sep>|<end_of_turn>"  # noqa: RUF001
)
END_OF_TURN = re.compile(
    r"</s>|<\|(im_end|eot_id|eom_id|END_OF_TURN_TOKEN|return|call|end_of_text)\|>|<turn\|>|<\|tool_response>"
    r"|<.end.of.sentence.>|<sep>|<end_of_turn>"
)
NARROW = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}


def with_template(folder, template, *, special=True, context=8192):
    """Unless `special`, the template's markers are plain text, save those that end a turn."""
    markers = sorted({m for m in re.findall(_MARKERS, template) if special or END_OF_TURN.fullmatch(m)})
    make_tiny(
        folder,
        template=template,
        added=markers,
        num_key_value_heads=1,
        max_position_embeddings=context,
        **NARROW,
    )
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ends = [token for text, token in tokenizer.get_added_vocab().items() if END_OF_TURN.fullmatch(text)]
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": {ends}}}')
    return folder
