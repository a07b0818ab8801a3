"""Embeds passages of mixed length through HTTP, beside sentence-transformers' `encode` in this process.

PYTHONPATH=. python benchmarks/embeddings.py book.txt
"""

import argparse
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer

from tests.support.checkpoints import MINILM, download
from tests.support.engines import model_file
from tests.support.service import Service

REQUEST_PASSAGES, CLIENTS = 100, 3


def cut_passages(text, count):
    """Of 8 to 160 words."""
    words, chance = text.split(), random.Random(0)
    starts = (chance.randrange(len(words) - 160) for _ in range(count))
    return [" ".join(words[start : start + chance.randint(8, 160)]) for start in starts]


def through_http(client, model, passages):
    def embed(start):
        answer = client.embeddings.create(model=model, input=passages[start : start + REQUEST_PASSAGES])
        return [each.embedding for each in answer.data]

    with ThreadPoolExecutor(CLIENTS) as pool:
        return np.concatenate(list(pool.map(embed, range(0, len(passages), REQUEST_PASSAGES))))


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=MINILM)
    parser.add_argument("--passages", type=int, default=2000)
    parser.add_argument("--embedded", action="store_true")
    args = parser.parse_args()
    passages, folder = cut_passages(args.text.read_text(), args.passages), download(args.model)
    reference = SentenceTransformer(str(folder), device="cpu")
    reference.encode(passages[:32])
    expected, base = timed(reference.encode, passages)
    print(f"sentence-transformers {len(passages) / base:6.1f} passages/s", flush=True)
    precisions = {"bfloat16": {}, "int8": {"quantize": "int8"}}
    files = [
        model_file(folder, name, init=init, truncate_prompt_tokens=-1) for name, init in precisions.items()
    ]
    with tempfile.TemporaryDirectory() as scratch, Service(Path(scratch)) as service:
        client = service.start(*files, flags=["--embedded"] * args.embedded).client()
        for name in precisions:
            through_http(client, name, passages[:32])
            vectors, seconds = timed(through_http, client, name, passages)
            cosines = (
                (vectors * expected).sum(1)
                / np.linalg.norm(vectors, axis=1)
                / np.linalg.norm(expected, axis=1)
            )
            print(f"{name:21} {len(passages) / seconds:6.1f} passages/s, {base / seconds:.2f} times")
            print(f"{'':21} least cosine {cosines.min():.5f}", flush=True)


if __name__ == "__main__":
    main()
