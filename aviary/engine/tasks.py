"""Works out a model's task: to generate, embed, rerank or transcribe."""

from aviary.config.schema import ModelConfig
from aviary.engine.request import Task
from aviary.errors import SetupError
from aviary.modeling.checkpoint import Checkpoint

ROUTES = {
    "generate": "/v1/chat/completions or /v1/completions",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank or /v1/score",
    "transcribe": "/v1/audio/transcriptions",
}
_CLASSIFIERS = ("Classification", "ForQuestionAnswering", "RewardModel")


def checkpoint_task(checkpoint: Checkpoint) -> Task:
    """Return the task that a checkpoint was made for, from its config files."""
    config = checkpoint.config
    if config["model_type"] == "whisper":
        return "transcribe"
    if checkpoint.settings("config_sentence_transformers.json").get("model_type") == "CrossEncoder":
        return "rerank"
    if checkpoint.is_embedding_model:
        return "embed"
    has_one_label = config.get("num_labels", len(config.get("id2label", "01"))) == 1
    return "rerank" if checkpoint.is_classifier and has_one_label else "generate"


def task_of(config: ModelConfig, checkpoint: Checkpoint) -> Task:
    """Return a model's task: `engine_config.task`, or else the one that its checkpoint was made for.

    Raise SetupError if the checkpoint cannot do it, or a setting does not suit it. A language model can
    rerank too.
    """
    engine, capable_of = config.engine_config, checkpoint_task(checkpoint)
    kinds = checkpoint.config.get("architectures", ())
    if capable_of == "generate" and (
        kind := next((name for name in kinds if name.endswith(_CLASSIFIERS)), None)
    ):
        raise SetupError(
            f"{checkpoint.folder / 'config.json'}: a {kind} does not generate text, "
            "and a reranker has one label."
        )
    if (task := engine.task or capable_of) != capable_of and (task, capable_of) != ("rerank", "generate"):
        advice = " An embedding model is one that sentence-transformers has saved." * (task == "embed")
        raise SetupError(f"engine_config.task is {task}, but this checkpoint can only {capable_of}.{advice}")
    for key, tasks in (("truncate_prompt_tokens", ("embed", "rerank")), ("rerank_prompt", ("rerank",))):
        if getattr(engine, key) and task not in tasks:
            raise SetupError(
                f"engine_config.{key} does not apply to a model whose task is {task}. Remove it."
            )
    return task
