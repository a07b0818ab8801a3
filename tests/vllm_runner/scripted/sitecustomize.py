"""In Aviary's worker: tells vLLM's `Recite` what the script has left to say. See tests/support/scripted."""

import json
import os
from importlib.util import find_spec
from pathlib import Path

if not find_spec("vllm"):  # vLLM's processes have this folder on their path too.
    from tokenizers import Tokenizer

    from aviary.engine.vllm import generating

    _construct, _make_body, _lines = generating.VllmGeneration.__init__, generating.generation_body, {}

    def _construct_scripted(self, job, vocabulary, *more, **options):
        _construct(self, job, vocabulary, *more, **options)
        prompt, path = vocabulary.decode(job.prompt, keep_special=True), Path(os.environ["SCRIPT_FILE"])
        path.with_suffix(".prompt").write_text(prompt)
        line = [line for cue, line in json.loads(path.read_text()) if cue in prompt][-1]
        tokens = Tokenizer.from_str(vocabulary.tokenizer_json).encode(line, add_special_tokens=False).ids
        _lines[job.prompt] = [*tokens, min(vocabulary.end_tokens)]

    def _scripted_body(job, generated, *more, **options):
        body, line = _make_body(job, generated, *more, **options), _lines[job.prompt]
        body["sampling_params"]["extra_args"] = {"line": line[len(generated) :] or line[-1:]}
        return body

    generating.VllmGeneration.__init__, generating.generation_body = _construct_scripted, _scripted_body
