"""Milliseconds a step in the scheduler and in the sampler, as the queue and the batch grow.

python benchmarks/queue_cost.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from aviary.config.loader import load_models
from aviary.config.schema import DeploymentConfig
from aviary.engine.inputs.tokenizer import ModelTokenizer
from aviary.engine.loading import load_engine
from aviary.engine.request import Job, Sampling
from aviary.machine import usable_cores
from aviary.weights.fetch import fetch

STEPS = 30


def main():
    [config] = load_models(sys.argv[1:])
    folder = fetch(config.engine_config, weights=True)
    vocabulary = ModelTokenizer(folder).vocabulary
    print("batch, requests, schedule, sample")
    for batch, requests in ((16, 16), (16, 160), (16, 1600), (64, 160), (64, 1600)):
        sized = config.model_copy(update={"deployment_config": DeploymentConfig(max_ongoing_requests=batch)})
        with tempfile.TemporaryDirectory() as traces:
            engine = load_engine(sized, folder, vocabulary, threads=usable_cores(), trace_folder=Path(traces))
            for key in range(requests):
                sampling = Sampling(max_tokens=100, temperature=0.7, top_p=0.95, ignore_eos=True, seed=key)
                engine.add(
                    key, engine.prepare(Job(prompt=(504, 1000 + key), sampling=sampling, tenant=str(key % 4)))
                )
            for _ in range(STEPS):
                engine.step()
            events = json.loads(next(Path(traces).iterdir()).read_text())
        phases = [
            [event["dur"] for event in events if event["name"] == name] for name in ("schedule", "sample")
        ]
        print(f"{batch:3} {requests:5}", *(f"{statistics.median(phase) / 1e3:6.3f}" for phase in phases))


if __name__ == "__main__":
    main()
