# What each key of a model file means, by section. `aviary schema` gives these to editors, and
# docs/reference/model-file.md is generated from that. "By default" replaces the schema's own default there.
"":
  enabled: With `false`, the file is skipped.
  engine_config: Which model it is, and how it runs.
  scaling_config: >-
    The workers of one replica. `{num_workers: 8, pipeline_stages: 2}` splits the layers into two halves, and
    shards each half over four GPUs.
  deployment_config: How many replicas there are, and how much each takes on.
  aliases: Other names for the model, or a map from each name to this model's weight in it.
  fallbacks: Up to eight models or aliases that answer when this one cannot.
  price: What a million tokens cost, in a currency of your choice and with up to six decimals.

engine_config:
  model_id: The name that clients use.
  hf_model_id: >-
    The Hub id, folder or GGUF file of the weights. By default `model_id`. A relative folder is looked for
    beside the file first. A folder must exist on every node.
  remote: Makes this a model on another server, which needs no workers.
  model_url: Shown in `/v1/models`.
  model_description: Shown in `/v1/models`.
  task: >-
    By default it is read from the checkpoint. A checkpoint that cannot do the named task is refused.
    `rerank` also makes a language model a reranker.
  runner: >-
    `torch` is Aviary's own engine, and `jax` is for TPUs. `auto` takes vLLM on a GPU, if it is installed and
    can run the file, and otherwise `torch`.
  vllm_args: Further flags for `vllm serve`. They override those that Aviary derives from the other keys.
  truncate_prompt_tokens: >-
    For an embedding model or a reranker, how many tokens of a long input to keep when the request does not
    say. `-1` keeps all that fit.
  rerank_prompt: >-
    The prompt that a language model gets for each document when it reranks, with `{query}`, `{document}` and
    perhaps `{instruction}`. By default Qwen3's.
  s3_mirror_config: Takes the weights from a bucket instead of the Hub.
  runtime_env: >-
    A Ray runtime environment for the workers. Ray writes it to its logs, so keep secrets out of it. Without
    Ray, only `env_vars` applies.
  model_init_kwargs: How the weights are loaded.
  scheduler: The context, the KV cache and the size of a step.
  generation: Sampling defaults, and how a chat becomes a prompt.
  speculation: >-
    Guesses the next few tokens cheaply, and checks them all in one step. On the CPU kernels it changes no
    text. The engine guesses as many as pay, by the measured cost of a step and how often its guesses are
    right. With a draft model, with a head or on a GPU, it guesses nothing from eight sequences on.
  lora_adapters: A list of up to 256 PEFT adapters, which are loaded at the start.
  lora_source: >-
    A folder or an `s3://` prefix of PEFT adapters. The model `BASE:NAME` is the one in its folder `NAME`,
    which is loaded at its first request.
  max_loras: How many adapters of `lora_source` a replica holds at once.
  max_lora_rank: Their highest rank. Each takes the memory and the time of that rank.

engine_config.remote:
  url: The base URL, as the protocol's SDK takes it.
  model: The model's name on that server. By default `model_id`.
  api_key_env: The environment variable that holds that server's key.
  protocol: The protocol that the server speaks.
  timeout_s: How long a whole answer may take.
  stream_timeout_s: How long each piece of a stream may take. By default `timeout_s`, up to 300.
  retries: How often a failure before the first token is tried again, before any fallback.
  allowed_failures: After more failures than this in a row, the model rests and its fallbacks answer.
  rest_s: The first rest. Each further one is twice as long, up to a minute.
  requests_per_minute: The most that all callers together send to it.
  tokens_per_minute: The most that all callers together use of it.
  drop_params: Leaves out a parameter that the server refuses, and names it in `X-Aviary-Ignored`.
  headers: Sent with each request. They cannot hold secrets.
  extra_body: Fields for each request that lacks them. A `null` removes that field from every request.

engine_config.s3_mirror_config:
  bucket_uri: "`s3://bucket/prefix`. The prefix directly holds the repository's files."
  endpoint_url: For a server other than AWS.
  anonymous: Sends no credentials. `s3://anonymous@bucket` means the same.
  s3_sync_args: "`[--no-sign-request]` means the same as `anonymous`."

engine_config.model_init_kwargs:
  revision: >-
    A Hub branch, tag or commit. By default `main`. A complete cached copy is used without asking the Hub, so
    name a commit to move to newer weights.
  dtype: >-
    `auto` is bfloat16, which Aviary's fast CPU kernels need. A model that runs on transformers on a CPU gets
    float32 instead if its checkpoint is float32 or quantized, or if it has several workers.
  quantize: >-
    Quantizes the weights as they load. `aviary quantize` makes better 4-bit weights. `fp8` quantizes the
    activations too, and needs a GPU of compute capability 8.9 or more.
  kv_cache_dtype: "`int8` nearly halves the KV cache."
  trust_remote_code: >-
    Lets a checkpoint run its own code, if transformers does not know its `model_type` or its tokenizer. Pin
    `revision` as well. Code that it names in another repository is not downloaded.
  config_overrides: >-
    Replaces settings of the checkpoint's `config.json`, as vLLM's `--hf-overrides` does.
    `{rope_scaling: {rope_type: yarn, factor: 4, original_max_position_embeddings: 32768}}` lengthens a context.

engine_config.scheduler:
  policy: Limits, in tokens.
  prefix_caching: >-
    A prompt that begins like an earlier one reuses its KV cache. Keys do not share cached prefixes, and nor
    do adapters.
  prompt_lookup: >-
    On the CPU kernels, a model without `speculation` drafts as `method: ngram` does, which changes no text.
    `false` turns that off.
  cache_tiers: Keeps more of the prefix cache in host memory and on disk. The blocks used longest ago go first.

engine_config.scheduler.policy:
  max_input_length: The longest prompt. By default the context less one.
  max_total_tokens: >-
    The context length, for the prompt and the answer together. It is vLLM's `max_model_len`. By default the
    checkpoint's own limit, or the size of the KV cache if that is less.
  max_batch_prefill_tokens: >-
    The most prompt tokens that one engine step computes, up to 4,096. A higher value reads prompts sooner,
    and makes running streams pause longer. By default 2,048 on a GPU. On a CPU it is 256, or 64 while streams
    are running (128 with AMX).
  max_batch_total_tokens: >-
    The size of the KV cache. By default it has room for `max_ongoing_requests` full contexts, if memory
    allows. On a GPU it then takes at most 90% of the memory that is free after loading. On a CPU it takes at
    most a quarter of the free memory, less what other models' caches may grow into, and only as it fills.

engine_config.scheduler.cache_tiers:
  host_gb: >-
    Memory for evicted blocks, for each replica. It is meant for GPUs and TPUs. On a CPU, raise
    `max_batch_total_tokens` instead.
  disk_gb: >-
    Disk for this model on each machine, under `AVIARY_CACHE`. Its replicas there share it, and each may pass
    the limit by a sixteenth for a moment. It shrinks when the disk is nearly full. If more than a gigabyte is
    waiting to be written, further blocks are skipped.

engine_config.generation:
  generate_kwargs: >-
    Defaults for the request parameters of these names. They override the checkpoint's
    `generation_config.json`.
  stopping_sequences: >-
    Texts and token ids that end every answer, besides a request's own. An entry that is itself a list of ids
    is decoded, and matched as text.
  prompt_format: A simple format to use in place of a chat template.
  chat_template: A Jinja text that replaces the tokenizer's chat template.
  chat_template_kwargs: "Defaults for the template's variables, such as `{enable_thinking: false}`."
  default_system_message: The system message of a chat that has none. The chat template stays in use.
  tool_format: How the model writes tool calls, if the format that `aviary check` shows is wrong.
  reasoning_format: The markers around the model's reasoning, if those that `aviary check` shows are wrong.

engine_config.generation.generate_kwargs:
  max_tokens: The longest answer.
  min_tokens: The shortest answer.
  temperature: 0 always takes the likeliest token.
  top_k: Samples from so many of the likeliest tokens.
  top_p: Samples from the likeliest tokens that have this much probability together.
  min_p: Leaves out tokens below this share of the best token's probability.
  typical_p: The mass kept by typical sampling.
  frequency_penalty: Lowers a token's logit for each time that the answer has it.
  presence_penalty: Lowers a token's logit once the answer has it.
  repetition_penalty: Scales the logits of tokens that the prompt or the answer has.
  seed: Makes sampled answers repeatable.
  ignore_eos: Goes on past the model's end token.
  watermark: Applies transformers' watermark.

engine_config.generation.prompt_format:
  system: The system turn, with `{instruction}` where its text goes.
  user: A user's turn, with `{instruction}`.
  assistant: An assistant's turn, with `{instruction}`.
  trailing_assistant: Ends the prompt.
  default_system_message: Used when a chat has none.
  system_in_user: Puts the system text at `{system}` in the first user turn.
  add_system_tags_even_if_message_is_empty: Writes the system turn even when it is empty.
  strip_whitespace: Trims each message.

engine_config.generation.reasoning_format:
  start: Such as `<think>`. If it is empty, every answer begins with reasoning.
  end: Such as `</think>`.

engine_config.speculation:
  method: >-
    `ngram` drafts what followed the same few tokens in the text, its `prediction` or the key's earlier
    answers, and what a grammar forces. It is the default on the CPU kernels.
    `draft` uses a small model with the same vocabulary, on a GPU for texts of up to 8,192 tokens.
    `mtp` uses the checkpoint's own multi-token head, and `eagle3` a head in the format of EAGLE or SpecForge.
    A head cannot be combined with `pipeline_stages`, sees at most 8,192 tokens, and sees a cached prefix only
    if it read that itself. Heads have been tested only with tiny random weights.
  model_id: The draft model, or the EAGLE-3 head. The first worker holds it, in int8.
  revision: As for the model.
  s3_mirror_config: As for the model.

engine_config.lora_adapters:
  model_id: The name that clients use for the adapter.
  hf_model_id: Its Hub id or folder. By default `model_id`.
  revision: As for the model.
  s3_mirror_config: As for the model.

scaling_config:
  num_workers: >-
    How many workers the model is split over. With one stage, this is vLLM's `tensor_parallel_size`. On
    Aviary's own engine it need not divide the number of attention heads.
  pipeline_stages: >-
    It must divide `num_workers`. The workers of a stage share its layers by tensor parallelism. A step of 128
    tokens or more (512 on GPUs) is cut into micro-batches, so that the stages work at once.
  num_gpus_per_worker: >-
    From 0, which means CPUs, to 1. A fraction needs `num_workers: 1`, and also bounds the share of GPU memory.
    By default each worker gets a free GPU, if the model runs on vLLM or torch is a CUDA build. Single-worker
    models that start together and find too few get equal shares. With none free, the model runs on CPUs and
    says so.
  gpu_memory_utilization: >-
    The part of a worker's share of its GPU's memory that it may use, as in vLLM. By default all of it, less a
    tenth of the KV cache. It has no effect on a CPU.
  num_cpus_per_worker: >-
    CPUs to reserve, and the threads to use. By default none is reserved: the replica's workers on a node
    divide its cores among them, and other models share the same cores.
  placement_strategy: How Ray places a replica's workers on nodes.
  resources_per_worker: Custom Ray resources. Memory for the weights is always reserved.
  pg_timeout_s: How long to wait for room in the cluster.
  prefill: >-
    Gives each replica extra worker groups, which compute long prompts and send it their KV blocks. It cannot
    be combined with `on_demand`.
  tpu: "A TPU slice, for `runner: jax`. The model is sharded over all its chips."

scaling_config.prefill:
  replicas: Groups for each replica. Each holds the whole model, with as many workers as the replica has.
  max_replicas: Another group starts when a prompt arrives and every group has two. By default `replicas`.
  min_tokens: A prompt is sent over only if it has more uncached tokens than this.
  downscale_delay_s: An added group stops once it has been idle for this long.
  num_cpus_per_worker: For the prefill workers. By default the replica's.

scaling_config.tpu:
  version: The generation of the chips.
  topology: >-
    The slice's shape, such as `2x4` or `2x2x4`. Set `num_workers` to its number of hosts. A host has four
    chips, or a whole v5e or v6e slice of up to eight. Several hosts need Ray.

deployment_config:
  autoscaling_config: Ray Serve's settings for adding and removing replicas.
  on_demand: Loads the model at its first request. `min_replicas` is then 0.
  max_ongoing_requests: Sequences that one replica runs at once.
  max_queued_requests: >-
    Sequences that may wait at one replica. Past it, requests get a 429. A request with many choices counts
    for at most an eighth of the room, so it cannot fill the queue alone.
  ray_actor_options: Ray's options for the replica's own process, which tokenizes.
  health_check_timeout_s: >-
    A worker or replica that is silent, or a busy engine that makes no progress, is replaced after this long.
    Time spent waiting for a core does not count. Time spent computing or reading the disk counts one
    sixtieth, but on a GPU or a TPU computing counts in full, unless it takes new memory as a compiler does.
    A load that stands still fails after 12 timeouts, or 60 on an accelerator. Downloads do not count.
  worker_wait_timeout_s: How long a request waits for a worker, from cold or after a failure.
  graceful_shutdown_timeout_s: How long a version that is being replaced or removed may finish its requests.

deployment_config.autoscaling_config:
  min_replicas: With 0, a request wakes the model and waits for it.
  initial_replicas: How many start at first. By default `min_replicas`.
  max_replicas: By default `min_replicas`, or 1.
  target_ongoing_requests: >-
    Replicas are added or removed until each has about so many requests. By default half of
    `max_ongoing_requests`.
  look_back_period_s: Load is averaged over this long.
  upscale_delay_s: How long the load must stay high before replicas are added.
  downscale_delay_s: How long the load must stay low before replicas are removed.
  downscale_to_zero_delay_s: The same for the last replica. By default `downscale_delay_s`.
  upscaling_factor: With 0.5, only half of the wanted replicas are added at a time. By default 1.
  downscaling_factor: The same for removing them. By default 1.

deployment_config.ray_actor_options:
  num_cpus: CPUs to reserve.
  num_gpus: GPUs to reserve.
  memory: Bytes to reserve.
  accelerator_type: Runs it on a node with this accelerator.
  resources: Custom Ray resources.
  runtime_env: A Ray runtime environment.

price:
  input: For prompt tokens. A second of sound counts as 10 of them.
  cached_input: For prompt tokens that were found in the cache. By default as `input`.
  cache_write: For prompt tokens that a remote model's server writes to its cache. By default as `input`.
  output: For generated tokens.
