"""Times the gaps between a stream's chunks, while the same server reads photos or a recording."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np

from benchmarks.features import models
from benchmarks.features.catalog import SAMPLED, photo_question, transcriptions
from benchmarks.features.clients import ask_server, http
from benchmarks.features.contenders import serve_aviary
from benchmarks.features.contest import HTTP
from benchmarks.features.hosted.replies import CHAT
from benchmarks.features.table import Row, format_seconds


def _gaps_during(url, disturb):
    """Return the seconds between a stream's chunks, for as long as `disturb` runs."""
    messages = [{"role": "user", "content": "Tell a story."}]
    body = {"model": models.SMOLVLM.name, "messages": messages, "max_tokens": 8000, "stream": True} | SAMPLED
    with http.stream("POST", url + CHAT, json=body) as response, ThreadPoolExecutor(1) as pool:
        chunks = (line for line in response.raise_for_status().iter_lines() if line.startswith("data: {"))
        next(chunks), next(chunks)  # The role, and the first token.
        disturbance, times = pool.submit(disturb), [time.perf_counter()]
        while not disturbance.done():
            if not next(chunks, None):
                raise RuntimeError("The stream ended before the work beside it.")
            times.append(time.perf_counter())
        disturbance.result()
    return np.diff(times)


def measure(setup, inputs):
    detail, seconds = ("low", 5) if setup.is_quick else ("auto", 240)
    with ExitStack() as running:
        _, url = serve_aviary(running, setup, models.SMOLVLM, models.WHISPER)
        show, play = partial(ask_server, url, models.SMOLVLM), partial(ask_server, url, models.WHISPER)
        show(photo_question(inputs, "low"))
        play(transcriptions(inputs, 1, 5))
        photos = [photo_question(inputs, detail) for _ in range(2)]
        disturbances = {
            "A stream alone": partial(time.sleep, 2),
            "Beside two photos": lambda: list(map(show, photos)),
            "Beside a recording": partial(play, transcriptions(inputs, 1, seconds)),
        }
        for name, disturb in disturbances.items():
            gaps = _gaps_during(url, disturb)
            note = f"no peer: the 99th percentile of {len(gaps)} gaps, at most {format_seconds(gaps.max())}"
            yield Row("gaps", HTTP, name, np.quantile(gaps, 0.99), notes=(note,))
