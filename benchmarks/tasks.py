"""Times speech, images, embeddings and reranking through HTTP, each beside its fastest peer.

PYTHONPATH=. python benchmarks/tasks.py book.txt --peers PYTHON [--only speech image ...]

PYTHON is another environment's, with `pip install faster-whisper openvino sentence-transformers pillow`.
It runs this file too, so whatever only one side has is imported late. A peer is timed in its own process,
with no HTTP, in each of several settings, and its best counts.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from difflib import SequenceMatcher
from functools import partial
from itertools import count, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

WHISPER, SMOLVLM = "openai/whisper-tiny", "HuggingFaceTB/SmolVLM-256M-Instruct"
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
CORES, ROUNDS, QUESTION = len(os.sched_getaffinity(0)), 3, "What is this?"


class Row(NamedTuple):
    work: str
    seconds: float
    peer: str
    peer_seconds: float

    def __str__(self):
        ratio = self.peer_seconds / self.seconds
        return f"{self.work:32}{self.seconds:7.3f} s  {self.peer:32}{self.peer_seconds:7.3f} s {ratio:5.2f}x"


def timed(function, rounds=ROUNDS):
    """Return the median of its seconds."""
    spans = []
    for _ in range(rounds):
        began = time.perf_counter()
        function()
        spans.append(time.perf_counter() - began)
    return statistics.median(spans)


def at_once(function, items, threads):
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


@contextmanager
def serving(*models, **settings):
    """Yield an embedded service, in which each model has its own name."""
    from tests.support.checkpoints import download
    from tests.support.engines import model_file
    from tests.support.service import Service

    files = [model_file(download(model), model, **settings) for model in models]
    with tempfile.TemporaryDirectory() as scratch, Service(Path(scratch)) as service:
        yield service.start(*files, flags=["--embedded"])


def beside_peer(python, peer, model, works, seconds):
    """Return a row for each work. The peer gives the seconds of each work in each of its settings."""
    from tests.support.checkpoints import download

    order = json.dumps([peer.__name__, str(download(model)), list(works.values())])
    output = subprocess.check_output([python, __file__, "--as-peer"], input=order, text=True)
    by_setting = json.loads(output.splitlines()[-1])
    best = [min(by_setting, key=lambda name: by_setting[name][at]) for at in range(len(works))]
    return [Row(work, seconds[at], best[at], by_setting[best[at]][at]) for at, work in enumerate(works)]


def cut_passages(text, number):
    """Return passages of 8 to 160 words."""
    words, chance = text.split(), random.Random(0)
    starts = (chance.randrange(len(words) - 160) for _ in range(number))
    return [" ".join(words[start : start + chance.randint(8, 160)]) for start in starts]


def read_aloud(text, seconds, folder):
    from tests.support.sounds import decode, encode, speak

    words = text.split()[len(text.split()) // 2 :][: 3 * seconds]
    (path := Path(folder, f"{seconds}.wav")).write_bytes(
        encode(decode(speak(" ".join(words)))[: seconds * 16_000])
    )
    return str(path)


def transcribe(service, path, model=WHISPER):
    client = service.client().with_options(timeout=900)
    return client.audio.transcriptions.create(model=model, file=Path(path)).text


def speech(text, python, recording=None):
    with tempfile.TemporaryDirectory() as folder:
        short, long = read_aloud(text, 5, folder), recording or read_aloud(text, 240, folder)
        works = {
            "Speech, 5 seconds": [short],
            "Speech, 4 minutes": [long],
            "Speech, 8 of those at once": [long] * 8,
        }
        with serving(WHISPER) as service:
            transcribe(service, short)
            seconds = [
                timed(
                    partial(at_once, partial(transcribe, service), paths, 8), ROUNDS if len(paths) == 1 else 1
                )
                for paths in works.values()
            ]
        return beside_peer(python, faster_whisper, WHISPER, works, seconds)


def faster_whisper(folder, works):
    """Greedy, in int8, and with no retries."""
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    def run(model, workers, paths):
        at_once(lambda path: list(model.transcribe(path, beam_size=1, temperature=0)[0]), paths, workers)

    with tempfile.TemporaryDirectory() as converted:
        TransformersConverter(folder, copy_files=["tokenizer.json"]).convert(converted, force=True)
        whole = WhisperModel(converted, compute_type="int8", cpu_threads=CORES)
        apart = WhisperModel(converted, compute_type="int8", cpu_threads=1, num_workers=CORES)
    settings = {
        "": (whole, 1),
        ", batched": (BatchedInferencePipeline(whole), 1),
        ", a core each": (apart, CORES),
    }
    seconds = {}
    for name, setting in settings.items():
        run(*setting, works[0])
        seconds[f"faster-whisper{name}"] = [timed(partial(run, *setting, paths), 1) for paths in works]
    return seconds


def word_error_rate(folder, transcriber):
    """`folder` has recordings, each with a .txt file of what is said. `transcriber` takes a path."""
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    normalize, errors, words = EnglishTextNormalizer({}), 0, 0
    for path in sorted(Path(folder).glob("*.wav")):
        said, heard = (
            normalize(each).split() for each in (path.with_suffix(".txt").read_text(), transcriber(path))
        )
        edits = SequenceMatcher(None, said, heard, autojunk=False).get_opcodes()
        errors += sum(max(end - start, to - at) for kind, start, end, at, to in edits if kind != "equal")
        words += len(said)
    return errors / words


def photo(seed, size=(1024, 768)):
    from PIL import Image

    noise = np.random.default_rng(seed).integers(0, 256, (48, 64, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC)


def show(service, seed, detail="auto"):
    """Ask for the first token about a photo that the service has not seen."""
    from tests.support.seeing import asking, saved

    message = asking(saved(photo(seed), "JPEG"), text=QUESTION, detail=detail)
    service.client().chat.completions.create(model=SMOLVLM, messages=[message], max_tokens=1)


def image(_, python):
    works, seeds = {"A 1024x768 photo, first token": "auto", "The same with detail: low": "low"}, count()
    with serving(SMOLVLM) as service:
        show(service, next(seeds), "low")
        seconds = [
            timed(lambda detail=detail: show(service, next(seeds), detail)) for detail in works.values()
        ]
    return beside_peer(python, transformers_vision, SMOLVLM, works, seconds)


def transformers_vision(folder, works):
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor, seconds = AutoProcessor.from_pretrained(folder), {}
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)

    def run(model, detail):
        inputs = processor(
            text=prompt, images=[photo(0)], do_image_splitting=detail != "low", return_tensors="pt"
        )
        model.generate(**inputs, max_new_tokens=1)

    for dtype in ("bfloat16", "float32"):
        model = AutoModelForImageTextToText.from_pretrained(folder, dtype=getattr(torch, dtype))
        run(model, "low")
        seconds[f"transformers, {dtype}"] = [timed(partial(run, model, detail), 2) for detail in works]
    return seconds


def embeddings(text, python):
    passages = cut_passages(text, 2000)
    works = {"Embed 8 passages": passages[:8], "Embed 2,000 passages": passages}
    with serving(EMBEDDER, truncate_prompt_tokens=-1) as service:
        create = partial(service.client().embeddings.create, model=EMBEDDER)

        def run(texts):
            at_once(lambda start: create(input=texts[start : start + 100]), range(0, len(texts), 100), 3)

        run(passages[:100])
        seconds = [timed(partial(run, texts), ROUNDS if texts[99:] else 21) for texts in works.values()]
    return beside_peer(python, encoders, EMBEDDER, works, seconds)


def least_cosines(text):
    """Return how far embeddings stray from sentence-transformers' float32, for each precision."""
    from sentence_transformers import SentenceTransformer

    import aviary
    from tests.support.checkpoints import download
    from tests.support.engines import model_file

    passages, folder, least = cut_passages(text, 300), download(EMBEDDER), {}
    wanted = SentenceTransformer(str(folder), device="cpu").encode(passages)  # The model normalizes them.
    for name, init in {"bfloat16": {}, "int8": {"quantize": "int8"}}.items():
        with aviary.LLM(model_file(folder, init=init, truncate_prompt_tokens=-1)) as llm:
            least[name] = (wanted * llm.embed(passages)).sum(1).min()
    return least


def rerank(text, python):
    pairs = [["Why is the sky blue?", passage] for passage in cut_passages(text, 1000)]
    works = {"Rerank 20 passages": pairs[:20], "Rerank 1,000 passages": pairs}
    with serving(RERANKER) as service:
        http = service.api().http

        def run(own):
            body = {"model": RERANKER, "query": own[0][0], "documents": [passage for _, passage in own]}
            http.post("/v1/rerank", json=body).raise_for_status()

        run(pairs[:100])
        seconds = [timed(partial(run, own), ROUNDS if own[99:] else 21) for own in works.values()]
    return beside_peer(python, encoders, RERANKER, works, seconds)


def encoders(folder, works):
    """sentence-transformers, and OpenVINO on small batches of texts of like length."""
    import openvino
    import torch
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

    is_pairs, runs = isinstance(works[0][0], list), {}
    for dtype in ("float32", "bfloat16"):
        model = (CrossEncoder if is_pairs else SentenceTransformer)(
            folder, model_kwargs={"dtype": getattr(torch, dtype)}
        )
        runs[f"sentence-transformers, {dtype}"] = partial(
            model.predict if is_pairs else model.encode, batch_size=8
        )
    tokenize = partial(
        AutoTokenizer.from_pretrained(folder), truncation=True, max_length=model.max_seq_length
    )
    plain = (AutoModelForSequenceClassification if is_pairs else AutoModel).from_pretrained(
        folder, return_dict=False
    )
    example = dict(tokenize(works[0], padding=True, return_tensors="pt"))
    compiled = openvino.compile_model(openvino.convert_model(plain, example_input=example), "CPU")

    def on_openvino(texts):
        ordered = sorted(texts, key=lambda each: len(str(each)))
        for start in range(0, len(ordered), size := 4 if texts[99:] else 1):
            compiled(dict(tokenize(ordered[start : start + size], padding=True, return_tensors="np")))

    runs["OpenVINO"] = on_openvino
    for run in runs.values():
        run(works[0])
    return {
        name: [timed(partial(run, texts), 1 if texts[99:] else 21) for texts in works]
        for name, run in runs.items()
    }


def stream_gaps(text):
    """Return the 99th percentile of a stream's gaps: alone, beside photos, and beside a recording."""

    def gaps_during(work):
        asked = {
            "messages": [{"role": "user", "content": "Tell a story."}],
            "extra_body": {"ignore_eos": True},
        }
        create, times = service.client().chat.completions.create, []
        with (
            create(model=SMOLVLM, max_tokens=6000, stream=True, **asked) as chunks,
            ThreadPoolExecutor(1) as pool,
        ):
            next(chunks), next(chunks)
            working = pool.submit(work)
            while not working.done() and next(chunks, None):
                times.append(time.perf_counter())
            working.result()
        return float(np.quantile([later - earlier for earlier, later in pairwise(times)], 0.99))

    with tempfile.TemporaryDirectory() as folder, serving(SMOLVLM, WHISPER) as service:
        return {
            "alone": gaps_during(partial(time.sleep, 3)),
            "beside photos": gaps_during(lambda: [show(service, seed) for seed in range(2)]),
            "beside a recording": gaps_during(partial(transcribe, service, read_aloud(text, 240, folder))),
        }


def main():
    timings = {each.__name__: each for each in (speech, image, embeddings, rerank)}
    parts = [*timings, "gaps", "cosines"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="English prose, to cut into passages and to read aloud")
    parser.add_argument("--peers", metavar="PYTHON", required=True)
    parser.add_argument("--only", nargs="*", choices=parts, default=parts)
    parser.add_argument("--recording", help="four minutes of speech, in place of a synthesizer's")
    parser.add_argument(
        "--transcripts", metavar="FOLDER", help="also count word errors on its .wav and .txt files"
    )
    args = parser.parse_args()
    text, timings["speech"] = args.text.read_text(), partial(speech, recording=args.recording)
    for name in filter(args.only.__contains__, timings):
        print(*timings[name](text, args.peers), sep="\n", flush=True)
    for name, seconds in stream_gaps(text).items() if "gaps" in args.only else ():
        print(f"A stream's gaps {name}: {seconds * 1000:.0f} ms at the 99th percentile")
    for name, cosine in least_cosines(text).items() if "cosines" in args.only else ():
        print(f"The least cosine to float32 in {name}: {cosine:.5f}")
    if args.transcripts:
        with serving(WHISPER) as service:
            print(f"Word errors: {word_error_rate(args.transcripts, partial(transcribe, service)):.1%}")


if __name__ == "__main__":
    if sys.argv[1:] == ["--as-peer"]:
        peer, *arguments = json.load(sys.stdin)
        print(json.dumps(globals()[peer](*arguments)))
    else:
        main()
