# What the request parameters mean, in groups. /openapi.json gives these to clients, and
# docs/reference/http.md is generated from that. `within` names the object of the body that holds them.
Input:
  routes: &generating [/v1/chat/completions, /v1/completions, /v1/responses, /v1/messages, /v1/fim/completions]
  parameters:
    model: The model's id, or an alias.
    messages: >-
      The conversation. The role `developer` counts as `system`. A message's text parts are joined by
      newlines. In a chat, parts other than text and images are refused.
    prompt: A text. Completions also takes a list of token ids, or a list of either.
    input: A text, or a list of items.
    instructions: The system message.
    system: The system message.
    suffix: The text after the answer, to fill in the middle. It is refused if the tokenizer has no tokens for that.
    chat_template_kwargs: 'Variables for the chat template, such as `{"enable_thinking": false}`.'
    add_generation_prompt: As in transformers.
    continue_final_message: Makes the model go on with the last message.
    truncate_prompt_tokens: "`100` keeps the prompt's last 100 tokens, and `-1` all that fit."
    truncation: >-
      `auto` leaves out the oldest exchanges, until `max_output_tokens` or a quarter of the context is free.
      System messages stay.
    previous_response_id: Continues a stored response.
    thread: >-
      Continues a conversation that the service holds in memory, for an hour. Anthropic's SDKs send a lost one
      again.
    resumption: Its `token` is refused. Send the unfinished answer as the last turn.

Sampling and stopping:
  routes: *generating
  parameters:
    max_tokens: >-
      The longest answer. It also ends where the context does. By default the rest of the context, except for
      completions, where it is 16 as at OpenAI.
    max_completion_tokens: The same as `max_tokens`.
    max_output_tokens: The same as `max_tokens`.
    min_tokens: The shortest answer. It is refused with structured output, where the grammar decides the end.
    temperature: Under 1e-4 it is greedy. It is applied first, then `top_k`, `top_p`, `min_p` and `typical_p`.
    top_k: Samples from so many of the likeliest tokens.
    top_p: Samples from the likeliest tokens that have this much probability together.
    min_p: Leaves out tokens below this share of the best token's probability.
    typical_p: The mass kept by typical sampling.
    frequency_penalty: It counts the answer's tokens.
    presence_penalty: It counts the answer's tokens.
    repetition_penalty: It counts the prompt's tokens too.
    logit_bias: A number to add to each listed token's logit.
    seed: On Aviary's CPU kernels, the same seed gives the same answer under any load.
    random_seed: The same as `seed`.
    stop: Up to 32 texts of 1,000 characters. No part of one is sent, even in a stream.
    stop_sequences: The same as `stop`.
    stop_token_ids: Up to 256 tokens that end the answer.
    ignore_eos: Goes on past the model's end token.
    include_stop_str_in_output: As in vLLM.
    skip_special_tokens: As in vLLM. A stop string may contain special tokens whether or not they are skipped.
    n: Up to 128 choices. The prompt is computed once for them all.
    best_of: Samples so many, and returns those with the highest mean log-probability. It is refused with `stream`.
    beam_width: >-
      Beam search with up to 32 beams, as in transformers. The choices are the `n` best. It is refused with
      `stream`, `best_of` or sampling settings.
    length_penalty: Beams are ranked by log-probability / length ^ `length_penalty`.
    watermark: >-
      Applies transformers' watermark before the temperature, with its default key and settings. Its
      `WatermarkDetector` finds it with the device `cpu`.

Structured output, tools and reasoning:
  routes: *generating
  parameters:
    response_format: "`json_object` or `json_schema`."
    text: Its `format` is `json_object` or `json_schema`.
    output_config: The answer's `format`, and the `effort` of its reasoning.
    output_format: The older spelling of `output_config.format`.
    structured_outputs: 'One of `json`, `regex`, `choice` and `grammar` (Lark or GBNF), as in `{"choice": ["Yes", "No"]}`.'
    guided_json: vLLM's older spelling of `structured_outputs.json`.
    guided_regex: vLLM's older spelling of `structured_outputs.regex`.
    guided_choice: vLLM's older spelling of `structured_outputs.choice`.
    guided_grammar: vLLM's older spelling of `structured_outputs.grammar`.
    tools: >-
      Up to 1,024 function, custom and built-in tools. Responses also takes namespaces. A custom tool's
      grammar is shown to the model, but not enforced.
    tool_choice: >-
      `auto`, `none`, `required`, or a tool. Required, named and `allowed_tools` calls follow a grammar, so they are valid from any model. With
      `none`, the model does not see the tools.
    parallel_tool_calls: With `false`, the answer has at most one call.
    reasoning_effort: >-
      `none` turns the template's switch off, or ends the prompt with an empty reasoning block. Any other
      effort turns reasoning on, and a template that takes an effort gets it. Otherwise `minimal`, `low` and
      `medium` are budgets of 128, 1,024 and 4,096 tokens, and the higher ones set none.
    reasoning: Its `effort` is as `reasoning_effort`. With `summary`, the whole reasoning is its own summary too.
    thinking: >-
      The types `disabled` and `between_tools` are as the effort `none`. `budget_tokens` is as
      `thinking_token_budget`. By default the template decides.
    thinking_token_budget: After so many tokens the reasoning is closed, and the model answers.

What comes back:
  routes: *generating
  parameters:
    stream: Sends the answer as server-sent events.
    stream_options: "`include_usage`, and vLLM's `continuous_usage_stats`."
    logprobs: Adds log-probabilities. They are the model's own, before bias, penalties, grammar and temperature.
    top_logprobs: Up to 20 alternatives for each token.
    prompt_logprobs: The same for the prompt, in vLLM's shape. It is refused with `stream`.
    echo: "Returns the prompt too, with its logprobs. With `max_tokens: 0`, that scores a text."
    include: "`message.output_text.logprobs` adds logprobs. Other values have no effect."
    store: >-
      With `true`, the answer is written to the state for 30 days. By default a response is held in memory for
      an hour, and a chat completion is not kept.
    metadata: It is kept with a stored answer.
    background: Returns at once, and the response goes on without its client.
    max_tool_calls: It has no effect, since it counts calls of hosted tools, which are never made.
    verbosity: It has no effect.
    web_search_options: It has no effect.

Caching and priority:
  routes: *generating
  parameters:
    cache_salt: Only requests with the same salt share cached prefixes.
    prompt_cache_key: Requests with the same value go to the same replica, and to the same model of an alias.
    prediction: >-
      Text that the answer is likely to repeat. A model that drafts by `ngram` on Aviary's own engine answers
      sooner with it, and `usage` counts the accepted and rejected tokens.
    priority: >-
      From -100 to 100, and lower goes first. It orders only the requests of one API key. A request with
      priority 1 is queued as if it had arrived 1,000 engine steps later, so it is delayed but never starved.

Embeddings:
  routes: [/v1/embeddings]
  parameters:
    model: The model's id, or an alias.
    input: A text, a list of token ids, or a list of either. Token ids get none of the checkpoint's prompts.
    input_type: >-
      Chooses one of the checkpoint's named prompts. `query` and `document` always work, and find prompts such
      as `search_query` and `passage`.
    encoding_format: How the vectors are written.
    dimensions: >-
      Cuts each vector and normalizes it again, if the checkpoint's config has `is_matryoshka` or lists the
      size in `matryoshka_dimensions`.
    truncate_prompt_tokens: >-
      Keeps so many of a long input's first tokens, or with -1 all that fit. The header `x-aviary-truncated`
      counts the inputs that were cut. Without it, a long input is refused by its index.

Reranking:
  routes: [/v1/rerank, /v1/score]
  parameters:
    model: The model's id, or an alias.
    query: What the documents are scored against.
    documents: Up to 2,048 texts, or objects with `text`.
    top_n: How many to return. 0 is all.
    return_documents: Repeats each document beside its score.
    max_tokens_per_doc: Cuts each document. The answer's `truncated_documents` counts those that were cut.
    text_1: One text to score against many, or the first of each pair.
    text_2: The many, or the second of each pair.
    instruction: Fills `{instruction}` in the prompt of a language model that reranks.
    truncate_prompt_tokens: A longer pair is cut to this. By default it is cut to the model's limit.

TGI:
  routes: ["/tgi/{model}/generate"]
  within: parameters
  parameters:
    max_new_tokens: By default the answer may fill the context. A number that does not fit is refused.
    do_sample: Turns sampling on. So does a body with no `parameters`.
    temperature: Turns sampling on, unless it is 1. At 0 the answer is greedy.
    top_k: Turns sampling on, unless its value changes nothing.
    top_p: Turns sampling on, unless it is 1.
    typical_p: Turns sampling on, unless it is 1.
    repetition_penalty: It counts the prompt's tokens too.
    frequency_penalty: It counts the answer's tokens.
    seed: By default one is drawn, and given in `details`.
    watermark: Applies transformers' watermark.
    stop: Up to 32 texts. The token that completes one stays in the answer.
    grammar: >-
      `{"type": "regex", "value": PATTERN}`, `{"type": "json", "value": SCHEMA}`, or
      `{"type": "json_schema", "value": {"schema": SCHEMA}}`.
    truncate: Keeps only so many of the prompt's last tokens.
    best_of: Up to 16 samples, of which the likeliest is the answer. It is refused with `seed` or a stream.
    adapter_id: One of the model's LoRA adapters.
    return_full_text: Puts the prompt before the answer. By default only the base URL does.
    details: Lists each token with its log-probability.
    decoder_input_details: The same for the prompt. It is refused with a stream.
    top_n_tokens: Up to 20 alternatives for each token.
