"""One client's speed with and without drafts, whether the default ones or a model file's, prompts included.

python benchmarks/speculation.py models/SmolLM2-1.7B-Instruct-draft.yaml chat
"""

import argparse
import colorsys
import inspect

from engine import drive, open_engine

from aviary.config.loader import load_models
from aviary.engine.request import Conversation, Job, Sampling

FUNCTION = """def summarise(sightings):
    counts = {}
    for sighting in sightings:
        if sighting.species not in counts:
            counts[sighting.species] = 0
        counts[sighting.species] += sighting.number
    ranked = sorted(counts.items(), key=lambda pair: pair[1], reverse=True)
    lines = [f"{species}: {number}" for species, number in ranked]
    return "\\n".join(lines)
"""
NOTICE = (
    "The reserve will be closed on Monday while the boardwalk is repaird. Visitors who have booked a "
    "guided walk can move it to any day in the following week, or ask for there money back at the gate. "
    "The hide by the north pond stays open, but it can only be reached from the village road, and dogs "
    "must be kept on a lead."
)
TASKS = {
    "chat": [
        "Why do some birds migrate while others stay all year?",
        "Write a short email asking my landlord to fix a leaking tap.",
        "What is the difference between a process and a thread?",
        "Suggest a simple dinner that I can cook with lentils.",
    ],
    "copy": [
        f"Repeat this file exactly, with no comment.\n\n```python\n{inspect.getsource(colorsys)[:3000]}\n```"
    ],
    "edit": [
        f"Rewrite this function with `lines` renamed to `rows`. Give only the code.\n\n{FUNCTION}",
        f"Copy out this notice, correcting its spelling mistakes and changing nothing else.\n\n{NOTICE}",
    ],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--tokens", type=int, default=128, help="the most of each answer")
    args = parser.parse_args()
    [config] = load_models([args.model])
    scheduler = config.engine_config.scheduler.model_copy(update={"prompt_lookup": False})
    without = config.engine_config.model_copy(update={"speculation": None, "scheduler": scheduler})
    results = []
    for each in (config.model_copy(update={"engine_config": without}), config):
        engine, tokenizer = open_engine(each)
        sampling = Sampling(max_tokens=args.tokens, temperature=args.temperature, top_p=0.95)
        chats = [Conversation(messages=({"role": "user", "content": text},)) for text in TASKS[args.task]]
        jobs = [
            Job(prompt=tokenizer.tokenize(chat, add_special_tokens=True), sampling=sampling) for chat in chats
        ]
        seconds, outputs = drive(engine, jobs, clients=1)
        results.append((seconds, outputs))
        load = engine.load()
        speed = sum(map(len, outputs)) / seconds
        print(f"{speed:.1f} tokens/s, {load.accepted_tokens} of {load.draft_tokens} draft tokens accepted")
        del engine
    print(f"{results[0][0] / results[1][0]:.2f}x, same text: {results[0][1] == results[1][1]}")


if __name__ == "__main__":
    main()
