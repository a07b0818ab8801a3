"""`engine_config.vllm_args`: further flags for `vllm serve`, but none that would cut Aviary off from it."""

import shlex
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

_RESERVED = {
    "Aviary chooses where vLLM listens": (
        *("--host", "--port", "--uds", "--grpc", "--headless", "--root-path", "--api-server-count", "-asc"),
        *("--api-key", "--ssl-keyfile", "--ssl-certfile", "--served-model-name", "--no-enable-scale-out"),
    ),
    "set engine_config.hf_model_id": ("--model", "--tokenizer"),
    "set model_init_kwargs.revision": ("--revision",),
    "write its flags out": ("--config",),
    "set scaling_config.num_workers": ("--tensor-parallel-size", "-tp", "--nnodes", "-n", "--node-rank"),
    "set scaling_config.pipeline_stages": ("--pipeline-parallel-size", "-pp"),
    "use replicas, under deployment_config.autoscaling_config": ("--data-parallel-size", "-dp"),
    "set deployment_config.max_ongoing_requests": ("--max-num-seqs",),
    "list adapters under engine_config.lora_adapters": ("--lora-modules",),
    "Aviary renders chats and reads answers; see engine_config.generation": (
        *("--chat-template", "--default-chat-template-kwargs", "--override-generation-config"),
        *("--reasoning-parser", "--tool-call-parser", "--enable-auto-tool-choice"),
    ),
    "schemas and forced tools need vLLM's tokenizer and llguidance": (
        *("--tokens-only", "--skip-tokenizer-init", "--structured-outputs-config"),
    ),
    "the watchdog and the metrics read vLLM's statistics": ("--disable-log-stats",),
}
_REASONS = {flag: reason for reason, flags in _RESERVED.items() for flag in flags}


def _split(value: Any) -> Any:
    """Split `vllm_args`, given as one string or as a list, into separate command-line arguments.

    A list item may hold both a flag and its value.
    """
    if isinstance(value, str):
        return shlex.split(value)
    if not isinstance(value, list | tuple):
        raise ValueError("expected a list of flags, such as [--enforce-eager, --block-size, 32]")
    arguments: list[Any] = []
    for item in value:
        if isinstance(item, str) and item.startswith("-") and " " in item.partition("=")[0]:
            flag, _, rest = item.partition(" ")
            arguments += [flag, rest.strip()] if rest.lstrip().startswith(("{", "[")) else shlex.split(item)
        else:
            arguments.append(str(item) if type(item) in (int, float) else item)
    return arguments


def _refuse_reserved(arguments: tuple[str, ...]) -> tuple[str, ...]:
    """Refuse the vLLM flags that Aviary sets itself or depends on."""
    if arguments and not arguments[0].startswith("-"):
        raise ValueError("must begin with a flag, such as --enforce-eager")
    for argument in arguments:
        flag = argument.partition("=")[0].partition(".")[0].replace("_", "-")
        if reason := _REASONS.get(flag):
            raise ValueError(f"{flag} cannot be passed to vLLM: {reason}")
    return arguments


VllmArguments = Annotated[tuple[str, ...], BeforeValidator(_split), AfterValidator(_refuse_reserved)]
