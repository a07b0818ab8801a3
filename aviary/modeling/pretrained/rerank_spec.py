"""How a checkpoint scores a query and a document."""

from dataclasses import dataclass

from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.pretrained.embedding_spec import longest_input

# What Qwen3-Reranker was trained on, from its model card.
QWEN_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
ANSWERS = ("yes", "no")


@dataclass(frozen=True, slots=True, kw_only=True)
class RerankSpec:
    prompt: str | None  # Without one, the two texts are tokenized as a pair.
    sigmoid: bool
    max_tokens: int


def read_rerank_spec(checkpoint: Checkpoint, prompt: str | None) -> RerankSpec:
    """Return a reranker's prompt template, whether its score goes through a sigmoid, and its token limit.

    Without a `prompt`, a language model gets Qwen3-Reranker's, and a classifier gets none.
    """
    config = checkpoint.config
    named = (
        checkpoint.settings("config_sentence_transformers.json").get("activation_fn"),
        config.get("sentence_transformers", {}).get("activation_fn"),
        config.get("sbert_ce_default_activation_function"),
    )
    return RerankSpec(
        prompt=prompt or (None if checkpoint.is_classifier else QWEN_PROMPT),
        sigmoid=not next(filter(None, named), "").endswith("Identity"),
        max_tokens=checkpoint.settings("sentence_bert_config.json").get("max_seq_length")
        or longest_input(checkpoint),
    )
