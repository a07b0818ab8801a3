"""Counts the work in replies, to check that every contender did the same."""

from collections import Counter

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
EMBEDDINGS, RERANK, TRANSCRIPTIONS = "/v1/embeddings", "/v1/rerank", "/v1/audio/transcriptions"


def count_tokens(prompt, output):
    return Counter({"prompt tokens": prompt, "output tokens": output})


def count_results(results):
    return Counter(results=len(results))


def count_words(text):
    return Counter(words=len(text.split()))


def count_reply(url, reply):
    """Count the work in a route's JSON reply."""
    if url == TRANSCRIPTIONS:
        return count_words(reply["text"])
    if url in (EMBEDDINGS, RERANK):
        return count_results(reply["data" if url == EMBEDDINGS else "results"])
    return count_tokens(reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"])


def total(counts):
    return sum(counts, Counter())
