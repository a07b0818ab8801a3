"""Makes a worker's model say what a script tells it to. A grammar still has the last word.

SCRIPT_FILE holds pairs: a text, and what to say if the prompt has it. The last pair that applies counts.
"""

import json
import os
import time
from pathlib import Path

from tokenizers import Tokenizer

from aviary.engine.core.generation import Generation
from aviary.engine.spec_decode.lookup import LookupProposer

_construct, _describe_edits = Generation.__init__, Generation.describe_edits


def _construct_scripted(self, job, vocabulary, *more):
    _construct(self, job, vocabulary, *more)
    prompt, path = vocabulary.decode(job.prompt, keep_special=True), Path(os.environ["SCRIPT_FILE"])
    path.with_suffix(".prompt").write_text(prompt)
    line = [line for cue, line in json.loads(path.read_text()) if cue in prompt][-1]
    tokens = Tokenizer.from_str(vocabulary.tokenizer_json).encode(line, add_special_tokens=False).ids
    self.script, self._has_edits = [*tokens, min(vocabulary.end_tokens)], True
    self.step_s = 0.02 * ("slowly" in prompt)


def _describe_scripted(self, edits, row):
    _describe_edits(self, edits, row)
    time.sleep(self.step_s)
    edits.biases.add(row, [self.script[min(self.generated, len(self.script) - 1)]], 100.0)


Generation.__init__, Generation.describe_edits = _construct_scripted, _describe_scripted
LookupProposer.max_drafts = 2  # Or a line that was said before would come all at once.
