"""In vLLM: favours the tokens of a request's line, one after another. A grammar still has the last word."""

from vllm.v1.sample.logits_processor import AdapterLogitsProcessor


class Recite(AdapterLogitsProcessor):
    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        line = (params.extra_args or {}).get("line")

        def favour(generated, logits):
            logits[line[min(len(generated), len(line) - 1)]] += 100
            return logits

        return favour if line else None
