"""The model file. descriptions.yaml, beside it, describes each key."""

import math
import string
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictInt,
    StringConstraints,
    model_validator,
)

from aviary.config.base import (
    Amount,
    Conflict,
    Count,
    Integer,
    Money,
    Number,
    PositiveAmount,
    PositiveCount,
    Section,
)
from aviary.config.remote import Remote, find_local_key
from aviary.config.vllm_args import VllmArguments
from aviary.errors import SetupError

HUB_TOKENS = frozenset({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"})  # Environment variables.
MAX_FALLBACKS = 8
_REMOTE_REQUESTS = 1024  # A remote model's default for max_ongoing_requests.

Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1024)]
Share = Annotated[Number, Field(ge=0, le=1)]
Penalty = Annotated[Number, Field(ge=-2, le=2)]
TokenId = Annotated[StrictInt, Field(ge=0)]
Seed = Annotated[Integer, Field(ge=-(2**63), lt=2**64)]


def _printable(name: str) -> str:
    """Refuse a name that has control or invisible characters."""
    if not name.isprintable():
        raise ValueError("has a control character or an invisible one; retype it")
    return name


def _list_of_one(value: Any) -> Any:
    """Wrap a lone string in a list."""
    return [value] if isinstance(value, str) else value


class S3Mirror(Section):
    bucket_uri: Name
    endpoint_url: Name | None = None
    anonymous: bool = False
    s3_sync_args: tuple[Literal["--no-sign-request"], ...] = ()

    @model_validator(mode="after")
    def _is_s3(self) -> Self:
        """Refuse a `bucket_uri` that is not an s3:// URI."""
        if not self.bucket_uri.startswith("s3://") or not self.bucket_uri[5:].strip("/"):
            raise Conflict("bucket_uri", "must look like s3://bucket/prefix")
        return self


class ModelInit(Section):
    revision: Name | None = None
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    quantize: Literal["int8", "int4", "fp8"] | None = None
    kv_cache_dtype: Literal["auto", "int8"] = "auto"
    trust_remote_code: bool = False
    config_overrides: dict[str, Any] = Field(default_factory=dict)  # Changes to the checkpoint's config.json.

    @property
    def weight_bits(self) -> int:
        """The bits per weight. 16 stands for any unquantized dtype."""
        return {None: 16, "int8": 8, "fp8": 8, "int4": 4}[self.quantize]


class Policy(Section):
    max_input_length: PositiveCount | None = None
    max_total_tokens: Annotated[Count, Field(ge=2)] | None = None
    max_batch_prefill_tokens: PositiveCount | None = None
    max_batch_total_tokens: Annotated[Count, Field(ge=16)] | None = None

    @model_validator(mode="after")
    def _limits_nest(self) -> Self:
        """Check that the input limit is below the context length, and that the KV cache holds a context."""
        total, pool = self.max_total_tokens, self.max_batch_total_tokens
        if total and self.max_input_length and self.max_input_length >= total:
            raise Conflict("max_input_length", f"leaves no room for an answer; lower it to {total - 1}")
        if total and pool and pool < total:
            raise Conflict(
                "max_batch_total_tokens",
                f"{pool} cannot hold one request of max_total_tokens; raise it to {total}, or lower that",
            )
        return self


class CacheTiers(Section):
    host_gb: Amount = 0
    disk_gb: Amount = 0

    @property
    def is_on(self) -> bool:
        return bool(self.host_gb or self.disk_gb)


class SchedulerConfig(Section):
    policy: Policy = Policy()
    prefix_caching: bool = True
    prompt_lookup: bool = True
    cache_tiers: CacheTiers = CacheTiers()

    @model_validator(mode="after")
    def _tiers_have_a_use(self) -> Self:
        """Refuse cache tiers without prefix caching."""
        if self.cache_tiers.is_on and not self.prefix_caching:
            raise Conflict("cache_tiers", "needs prefix_caching; remove one of them")
        return self


class SamplingDefaults(Section):
    """Sampling settings that a request, a model file and a checkpoint can each give."""

    max_tokens: Count | None = None
    min_tokens: Count | None = None
    temperature: Amount | None = None
    top_k: Annotated[Integer, Field(ge=-1)] | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    typical_p: Annotated[Share, Field(gt=0)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Annotated[Number, Field(ge=1e-3, le=1e3)] | None = None
    seed: Seed | None = None
    ignore_eos: bool | None = None
    watermark: bool | None = None

    @staticmethod
    def unchecked(values: dict[str, Any]) -> "SamplingDefaults":
        """Build SamplingDefaults from `values` without validation, faster than `model_construct` does."""
        return _NO_SAMPLING.model_copy(update=values)


_NO_SAMPLING = SamplingDefaults()


class PromptFormat(Section):
    system: str
    user: str
    assistant: str
    trailing_assistant: str
    default_system_message: str = ""
    system_in_user: bool = False
    add_system_tags_even_if_message_is_empty: bool = False
    strip_whitespace: bool = True

    @model_validator(mode="after")
    def _has_its_fields(self) -> Self:
        """Check that each role's template has the placeholders that it needs, and no others."""
        for key in ("system", "user", "assistant"):
            needed = {"instruction", "system"} if key == "user" and self.system_in_user else {"instruction"}
            allowed = {"instruction", "system"} if key == "user" else needed
            try:
                fields = {field for _, field, _, _ in string.Formatter().parse(getattr(self, key))} - {None}
            except ValueError:
                raise Conflict(key, "has a lone brace; write a literal one twice") from None
            if missing := sorted(needed - fields):
                raise Conflict(key, f"must contain {{{missing[0]}}}")
            if unknown := fields - allowed:
                raise Conflict(key, f"has the unknown field {{{unknown.pop()}}}; write a literal brace twice")
        return self


ToolFormatName = Literal[
    "hermes",
    "llama3",
    "mistral",
    "granite",
    "firefunction",
    "pythonic",
    "lfm2",
    "qwen3_coder",
    "deepseek",
    "kimi",
    "harmony",
]


class ReasoningMarkers(Section):
    start: str  # If it is empty, every answer begins with reasoning.
    end: Annotated[str, Field(pattern=r"\S")]


class GenerationConfig(Section):
    generate_kwargs: SamplingDefaults = SamplingDefaults()
    stopping_sequences: Annotated[
        tuple[
            Annotated[str, Field(min_length=1)]
            | TokenId
            | Annotated[tuple[TokenId, ...], Field(min_length=1)],
            ...,
        ],
        BeforeValidator(_list_of_one),
    ] = ()
    prompt_format: PromptFormat | None = None
    chat_template: Annotated[str, Field(min_length=1)] | None = None
    chat_template_kwargs: dict[str, bool | int | float | str] = Field(default_factory=dict)
    default_system_message: str = ""  # For a chat that has no system message.
    tool_format: ToolFormatName | None = None
    reasoning_format: ReasoningMarkers | None = None

    @model_validator(mode="after")
    def _has_one_layout(self) -> Self:
        """Refuse a prompt format beside a chat template, two system messages, or a template's path."""
        for key in ("chat_template", "chat_template_kwargs"):
            if self.prompt_format and getattr(self, key):
                raise Conflict(key, "cannot be combined with prompt_format; keep one")
        if self.default_system_message and self.prompt_format and self.prompt_format.default_system_message:
            raise Conflict("default_system_message", "is also set in prompt_format; keep one")
        if self.chat_template and not any(mark in self.chat_template for mark in ("{{", "{%")):
            raise Conflict("chat_template", "must be the Jinja text itself, not a file's name")
        return self


class Speculation(Section):
    method: Literal["ngram", "draft", "mtp", "eagle3"]
    model_id: Name | None = None
    revision: Name | None = None
    s3_mirror_config: S3Mirror | None = None

    @model_validator(mode="after")
    def _names_its_draft(self) -> Self:
        """Require a draft model for the methods that use one, and refuse one for the others."""
        if self.method in ("draft", "eagle3") and not self.model_id:
            raise Conflict("method", "needs a model_id beside it: the draft model's Hub id or folder")
        if self.method in ("ngram", "mtp") and (unused := sorted(self.model_fields_set - {"method"})):
            raise Conflict(unused[0], "applies only to `method: draft` and `method: eagle3`")
        return self


ModelId = Annotated[Name, AfterValidator(_printable)]


class AdapterSource(Section):
    model_id: ModelId
    hf_model_id: Name | None = None
    revision: Name | None = None
    s3_mirror_config: S3Mirror | None = None

    @property
    def source(self) -> str:
        """The Hub id or folder of the adapter."""
        return self.hf_model_id or self.model_id


def _folder_or_bucket(location: str) -> str:
    """Refuse a location that is neither a folder's path nor an s3:// URI."""
    scheme, is_uri, rest = location.partition("://")
    if not location.isprintable() or (is_uri and not (scheme == "s3" and rest.partition("/")[0])):
        raise ValueError("must be a folder, or s3://BUCKET/PREFIX")
    return location


def _not_zero(count: int) -> int:
    """Refuse 0 as a prompt truncation length, which must be positive, or -1 for the model's limit."""
    if not count:
        raise ValueError("must be at least 1, or -1 for the model's limit")
    return count


Truncation = Annotated[Integer, Field(ge=-1), AfterValidator(_not_zero)]


class EngineConfig(Section):
    model_id: ModelId
    hf_model_id: Name | None = None
    remote: Remote | None = None
    model_url: str | None = None
    model_description: str | None = None
    task: Literal["generate", "embed", "rerank", "transcribe"] | None = None
    runner: Literal["auto", "torch", "jax", "vllm"] = "auto"
    vllm_args: VllmArguments = ()
    truncate_prompt_tokens: Truncation | None = None
    rerank_prompt: Annotated[str, Field(pattern=r"\{document\}")] | None = None
    s3_mirror_config: S3Mirror | None = None
    runtime_env: dict[str, Any] = Field(default_factory=dict)
    model_init_kwargs: ModelInit = ModelInit()
    scheduler: SchedulerConfig = SchedulerConfig()
    generation: GenerationConfig = GenerationConfig()
    speculation: Speculation | None = None
    lora_adapters: Annotated[tuple[AdapterSource, ...], Field(max_length=256)] = ()
    lora_source: Annotated[Name, AfterValidator(_folder_or_bucket)] | None = None
    max_loras: Annotated[PositiveCount, Field(le=1024)] = 16
    max_lora_rank: Annotated[PositiveCount, Field(le=512)] = 16

    @model_validator(mode="after")
    def _lora_keys_have_a_use(self) -> Self:
        """Refuse `lora_source` on JAX, and its limits without it."""
        if self.lora_source and self.runner == "jax":
            raise Conflict("lora_source", "does not apply to `runner: jax`; list adapters in lora_adapters")
        for key in ("max_loras", "max_lora_rank"):
            if getattr(self, key) != type(self).model_fields[key].default and not self.lora_source:
                raise Conflict(key, "applies only to the adapters of a lora_source; add one, or remove it")
        return self

    @model_validator(mode="after")
    def _vllm_args_have_a_use(self) -> Self:
        """Refuse `vllm_args` with a runner other than vLLM."""
        if self.vllm_args and self.runner in ("torch", "jax"):
            raise Conflict("vllm_args", f"does not apply to `runner: {self.runner}`; remove one of them")
        return self

    @property
    def draft(self) -> "EngineConfig | None":
        """The draft model's config, or None. It is always int8, as its precision cannot change an answer."""
        if not self.speculation or not self.speculation.model_id:
            return None
        return EngineConfig(
            model_id=self.speculation.model_id,
            s3_mirror_config=self.speculation.s3_mirror_config,
            model_init_kwargs=ModelInit(revision=self.speculation.revision, quantize="int8"),
        )

    @property
    def env_vars(self) -> dict[str, str]:
        return dict(self.runtime_env.get("env_vars", {}))

    @property
    def source(self) -> str:
        """The Hub id or folder of the weights."""
        return self.hf_model_id or self.model_id

    @property
    def checkpoint(self) -> str:
        """Where the weights are read from, or a remote model's name on its server."""
        if self.remote:
            return self.remote.model or self.model_id
        return self.s3_mirror_config.bucket_uri if self.s3_mirror_config else self.source


class PrefillConfig(Section):
    """Worker groups that compute long prompts for one replica. They are sharded as its own group is."""

    replicas: Annotated[PositiveCount, Field(le=64)] = 1
    max_replicas: Annotated[PositiveCount, Field(le=64)] | None = None
    min_tokens: Annotated[Count, Field(ge=16)] = 256
    downscale_delay_s: Amount = 600
    num_cpus_per_worker: Amount | None = None

    @property
    def most_replicas(self) -> int:
        """`max_replicas`, or by default `replicas`."""
        return self.max_replicas or self.replicas

    @model_validator(mode="after")
    def _counts_nest(self) -> Self:
        """Check that `max_replicas` is at least `replicas`."""
        if self.most_replicas < self.replicas:
            raise Conflict("max_replicas", f"must be at least replicas, which is {self.replicas}")
        return self


class TpuSlice(Section):
    version: Literal["v4", "v5e", "v5p", "v6e"]
    topology: Annotated[str, Field(pattern=r"^[1-9]\d?(x[1-9]\d?){1,2}$")]

    @property
    def chips(self) -> int:
        return math.prod(map(int, self.topology.split("x")))

    @property
    def hosts(self) -> int:
        """The slice's host count. A host has four chips, or up to eight for a small v5e or v6e slice."""
        return 1 if self.version in ("v5e", "v6e") and self.chips <= 8 else max(self.chips // 4, 1)


class ScalingConfig(Section):
    num_workers: Annotated[PositiveCount, Field(le=1024)] = 1
    pipeline_stages: PositiveCount = 1
    num_gpus_per_worker: Share = 0
    gpu_memory_utilization: Annotated[Share, Field(gt=0)] | None = None
    num_cpus_per_worker: Amount | None = None
    placement_strategy: Literal["PACK", "STRICT_PACK", "SPREAD", "STRICT_SPREAD"] = "PACK"
    resources_per_worker: dict[str, Amount] = Field(default_factory=dict)
    pg_timeout_s: PositiveAmount = 600
    prefill: PrefillConfig | None = None
    tpu: TpuSlice | None = None

    @property
    def leaves_device_open(self) -> bool:
        """Whether the file leaves `num_gpus_per_worker` unset, so that Aviary chooses the device."""
        return "num_gpus_per_worker" not in self.model_fields_set

    @property
    def groups(self) -> int:
        """The number of worker groups that one replica starts with: its own, and its prefill groups."""
        return 1 + (self.prefill.replicas if self.prefill else 0)

    @model_validator(mode="after")
    def _stages_divide(self) -> Self:
        """Refuse a worker count that does not match the pipeline stages or the TPU slice's hosts.

        Also refuse fractional GPUs with several workers, and CPU or GPU in `resources_per_worker`.
        """
        if self.num_workers % self.pipeline_stages:
            raise Conflict("pipeline_stages", f"must divide num_workers, which is {self.num_workers}")
        if self.num_workers > 1 and 0 < self.num_gpus_per_worker < 1:
            raise Conflict(
                "num_gpus_per_worker", "must be 1 with several workers: NCCL ranks cannot share a GPU"
            )
        if self.tpu and self.tpu.hosts != self.num_workers:
            raise Conflict(
                "tpu", f"has {self.tpu.hosts} host(s), each with one worker; set num_workers to that"
            )
        if reserved := {"CPU", "GPU"} & self.resources_per_worker.keys():
            raise Conflict("resources_per_worker", f"use num_{reserved.pop().lower()}s_per_worker for that")
        return self


class Autoscaling(Section):
    min_replicas: Count = 1
    initial_replicas: Count | None = None
    max_replicas: PositiveCount | None = None
    target_ongoing_requests: PositiveAmount | None = None
    look_back_period_s: PositiveAmount = 30
    upscale_delay_s: Amount = 30
    downscale_delay_s: Amount = 600
    downscale_to_zero_delay_s: Amount | None = None
    upscaling_factor: PositiveAmount | None = None
    downscaling_factor: PositiveAmount | None = None

    @property
    def most_replicas(self) -> int:
        """`max_replicas`, or by default `min_replicas` but at least 1."""
        return self.max_replicas or max(self.min_replicas, 1)

    @property
    def idle_delay_s(self) -> float:
        """How long the last replica stays once it is idle, if the model may scale to zero."""
        own = self.downscale_to_zero_delay_s
        return self.downscale_delay_s if own is None else own

    @property
    def first_replicas(self) -> int:
        """The replica count to start with: `initial_replicas`, or by default `min_replicas`."""
        return self.min_replicas if self.initial_replicas is None else self.initial_replicas

    @model_validator(mode="after")
    def _counts_nest(self) -> Self:
        """Check that min_replicas <= initial_replicas <= max_replicas."""
        if self.most_replicas < self.min_replicas:
            raise Conflict("max_replicas", f"must be at least min_replicas, which is {self.min_replicas}")
        if not self.min_replicas <= self.first_replicas <= self.most_replicas:
            raise Conflict("initial_replicas", "must lie between min_replicas and max_replicas")
        return self


class ActorOptions(Section):
    num_cpus: Amount = 0
    num_gpus: Amount = 0
    memory: Count | None = None
    accelerator_type: Name | None = None
    resources: dict[str, Amount] = Field(default_factory=dict)
    runtime_env: dict[str, Any] = Field(default_factory=dict)


class DeploymentConfig(Section):
    autoscaling_config: Autoscaling = Autoscaling()
    on_demand: bool = False
    max_ongoing_requests: Annotated[PositiveCount, Field(le=4096)] = 64
    max_queued_requests: Count = 256
    ray_actor_options: ActorOptions = ActorOptions()
    health_check_timeout_s: Annotated[Number, Field(ge=2)] = 10
    worker_wait_timeout_s: PositiveAmount = 600
    graceful_shutdown_timeout_s: Amount = 600


class Price(Section):
    """What a million tokens cost, in a currency of the operator's choice."""

    input: Money
    cached_input: Money | None = None  # By default, the price of `input`.
    # For tokens that a remote model writes to its cache. By default, the price of `input`.
    cache_write: Money | None = None
    output: Money = Decimal(0)


def equal_shares(value: Any) -> Any:
    """Read a name or a list of names as a mapping that gives each the weight 1."""
    names = _list_of_one(value)
    return dict.fromkeys(map(str, names), 1) if isinstance(names, list | tuple) else names


class ModelConfig(Section):
    enabled: bool = True
    engine_config: EngineConfig
    scaling_config: ScalingConfig = ScalingConfig()
    deployment_config: DeploymentConfig = DeploymentConfig()
    aliases: Annotated[dict[ModelId, PositiveAmount], BeforeValidator(equal_shares)] = Field(
        default_factory=dict
    )
    fallbacks: Annotated[
        tuple[ModelId, ...], BeforeValidator(_list_of_one), Field(max_length=MAX_FALLBACKS)
    ] = ()
    price: Price | None = None

    @model_validator(mode="before")
    @classmethod
    def _remote_takes_more_requests(cls, data: Any) -> Any:
        """Give a remote model its higher default for `max_ongoing_requests`."""
        match data:
            case {"engine_config": {"remote": dict()}} if isinstance(
                own := data.get("deployment_config") or {}, dict
            ):
                given = own.get("max_ongoing_requests")
                bound = _REMOTE_REQUESTS if given is None else given
                return data | {"deployment_config": own | {"max_ongoing_requests": bound}}
        return data

    @model_validator(mode="after")
    def _remote_has_only_its_keys(self) -> Self:
        """Refuse keys, tasks and stop token ids that do not apply to a remote model."""
        if not self.is_remote:
            return self
        engine = self.engine_config
        if key := find_local_key(self.model_dump(exclude_defaults=True)):
            raise Conflict(key, "does not apply to a remote model; remove it")
        tasks = (None, "generate", "embed") if self.remote.protocol == "openai" else (None, "generate")
        if engine.task not in tasks:
            raise Conflict(
                "engine_config.task", f"must be {' or '.join(map(str, tasks[1:]))} for this protocol"
            )
        if not all(isinstance(stop, str) for stop in engine.generation.stopping_sequences):
            raise Conflict("engine_config.generation.stopping_sequences", "must be texts for a remote model")
        return self

    @model_validator(mode="after")
    def _names_others(self) -> Self:
        """Refuse an alias or a fallback that is one of this model's own ids."""
        for key in ("aliases", "fallbacks"):
            if own := {*getattr(self, key)} & {*self.served_ids}:
                raise Conflict(key, f"{min(own)!r} is this model's own id; remove it")
        return self

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        """Refuse `tpu` without JAX, and `prefill` with `on_demand` or without prefix caching."""
        engine, scaling = self.engine_config, self.scaling_config
        if scaling.tpu and engine.runner != "jax":
            raise Conflict("scaling_config", "tpu needs `runner: jax` in engine_config")
        if scaling.prefill and self.deployment_config.on_demand:
            raise Conflict("scaling_config", "prefill cannot be combined with on_demand; remove one of them")
        if scaling.prefill and not engine.scheduler.prefix_caching:
            raise Conflict("scaling_config", "prefill needs scheduler.prefix_caching; remove one of them")
        return self

    @property
    def may_take_gpu(self) -> bool:
        """Whether Aviary may choose a GPU for the model, since its file does not set the device."""
        return self.scaling_config.leaves_device_open and self.engine_config.runner != "jax"

    @property
    def is_remote(self) -> bool:
        return self.engine_config.remote is not None

    @property
    def remote(self) -> Remote:
        """The `remote` section. The model must be a remote one."""
        assert self.engine_config.remote
        return self.engine_config.remote

    @property
    def model_id(self) -> str:
        return self.engine_config.model_id

    @property
    def autoscaling(self) -> Autoscaling:
        """The effective autoscaling settings. An on-demand model always scales to zero."""
        given, asleep = (
            self.deployment_config.autoscaling_config,
            {"min_replicas": 0, "initial_replicas": None},
        )
        if not self.deployment_config.on_demand:
            return given
        return given.model_copy(update=asleep | {"max_replicas": given.most_replicas})

    @property
    def served_ids(self) -> tuple[str, ...]:
        """The model's id, followed by those of its listed LoRA adapters."""
        return self.model_id, *(adapter.model_id for adapter in self.engine_config.lora_adapters)

    def with_chat_template(self, template: str) -> Self:
        generation = self.engine_config.generation.model_copy(update={"chat_template": template})
        engine = self.engine_config.model_copy(update={"generation": generation})
        return self.model_copy(update={"engine_config": engine})

    def as_on_demand(self) -> Self:
        """Return a copy that is loaded only when it is asked for. A remote model is unchanged.

        Raise SetupError for a model with prefill workers.
        """
        if self.is_remote:  # It holds no memory.
            return self
        if self.scaling_config.prefill:
            raise SetupError(f"{self.model_id}: scaling_config.prefill cannot be combined with --on-demand.")
        settings = self.deployment_config.model_copy(update={"on_demand": True})
        return self.model_copy(update={"deployment_config": settings})

    def for_prefill(self) -> Self:
        """Return the config for this model's prefill workers, without speculation or cache tiers.

        The model must have `scaling_config.prefill`.
        """
        scaling, engine = self.scaling_config, self.engine_config
        assert scaling.prefill
        cpus = scaling.prefill.num_cpus_per_worker or scaling.num_cpus_per_worker
        scheduler = engine.scheduler.model_copy(update={"cache_tiers": CacheTiers()})
        return self.model_copy(
            update={
                "scaling_config": scaling.model_copy(update={"prefill": None, "num_cpus_per_worker": cpus}),
                "engine_config": engine.model_copy(update={"speculation": None, "scheduler": scheduler}),
            }
        )

    def on_gpus(self, share: float) -> Self:
        """Return a copy with `num_gpus_per_worker` set to `share`."""
        scaling = self.scaling_config.model_copy(update={"num_gpus_per_worker": share})
        return self.model_copy(update={"scaling_config": scaling})

    def public(self) -> dict[str, Any]:
        """Return the settings as a JSON-ready dict, less runtime_env and vllm_args, which may be secret."""
        hidden: Any = {
            "engine_config": {"runtime_env", "vllm_args"},
            "deployment_config": {"ray_actor_options": {"runtime_env"}},
        }
        return self.model_dump(mode="json", exclude=hidden)
