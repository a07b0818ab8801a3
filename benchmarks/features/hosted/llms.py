"""`aviary.LLM` and vLLM's `LLM`. Each answers a Work, whose bodies differ only in their inputs."""

from benchmarks.features.hosted.replies import (
    CHAT,
    EMBEDDINGS,
    RERANK,
    TRANSCRIPTIONS,
    count_results,
    count_tokens,
    count_words,
    total,
)


def _split(bodies, key):
    """Return each body's value of `key`, and their other fields."""
    return [body[key] for body in bodies], {name: value for name, value in bodies[0].items() if name != key}


def _count_generated(results):
    return total(
        count_tokens(len(result.prompt_token_ids), sum(len(output.token_ids) for output in result.outputs))
        for result in results
    )


def aviary_llm(model_file, adapter):
    import aviary

    llm = aviary.LLM(model_file)

    def answer(url, bodies):
        if url == TRANSCRIPTIONS:
            return total(count_words(llm.transcribe(body["file"]).text) for body in bodies)
        if url == RERANK:
            return total(count_results(llm.rerank(**body)) for body in bodies)
        if url == EMBEDDINGS:
            groups, fields = _split(bodies, "input")
            return count_results(llm.embed([text for group in groups for text in group], **fields))
        generate, key = (llm.chat, "messages") if url == CHAT else (llm.generate, "prompt")
        prompts, fields = _split(bodies, key)
        return _count_generated(generate(prompts, adapter=adapter, progress=False, **fields))

    return {"answer": answer}


def vllm_llm(settings, adapter_folder):
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest
    from vllm.sampling_params import BeamSearchParams, StructuredOutputsParams

    llm = LLM(**settings)
    lora = adapter_folder and LoRARequest("adapter", 1, adapter_folder)

    def search(prompts, beam_width, max_tokens, ignore_eos, n):
        parameters = BeamSearchParams(beam_width, max_tokens, ignore_eos)
        for result in llm.beam_search([{"prompt": prompt} for prompt in prompts], parameters):
            beams = result.sequences[:n]
            prompt_tokens = len(beams[0].orig_prompt["prompt_token_ids"])
            yield count_tokens(prompt_tokens, sum(len(beam.tokens) - prompt_tokens for beam in beams))

    def answer(_, bodies):
        prompts, fields = _split(bodies, "prompt")
        if "beam_width" in fields:
            return total(search(prompts, **fields))
        if "structured_outputs" in fields:
            fields["structured_outputs"] = StructuredOutputsParams(**fields["structured_outputs"])
        return _count_generated(
            llm.generate(prompts, SamplingParams(**fields), lora_request=lora, use_tqdm=False)
        )

    return {"answer": answer}
