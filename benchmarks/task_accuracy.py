"""How far embeddings stray from float32, and how many words of recordings are heard wrong.

PYTHONPATH=. python benchmarks/task_accuracy.py [--text FILE] [--transcripts FOLDER]
"""

import argparse
import random
from difflib import SequenceMatcher
from pathlib import Path

import aviary
from tests.support.checkpoints import MINILM, WHISPER, download
from tests.support.engines import model_file


def cut_passages(text, number):
    """Return passages of 8 to 160 words."""
    words, chance = text.split(), random.Random(0)
    starts = (chance.randrange(len(words) - 160) for _ in range(number))
    return [" ".join(words[start : start + chance.randint(8, 160)]) for start in starts]


def least_cosines(text):
    """Return the least cosine to sentence-transformers' float32, for each precision."""
    from sentence_transformers import SentenceTransformer

    passages, folder, least = cut_passages(text, 300), download(MINILM), {}
    wanted = SentenceTransformer(str(folder), device="cpu").encode(passages)  # The model normalizes them.
    for name, init in {"bfloat16": {}, "int8": {"quantize": "int8"}}.items():
        with aviary.LLM(model_file(folder, init=init, truncate_prompt_tokens=-1)) as llm:
            least[name] = (wanted * llm.embed(passages)).sum(1).min()
    return least


def word_error_rate(folder):
    """Return the share of words that whisper-tiny gets wrong in the folder's recordings."""
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    normalize, errors, words = EnglishTextNormalizer({}), 0, 0
    with aviary.LLM(WHISPER) as llm:
        for path in sorted(folder.glob("*.wav")):
            said = normalize(path.with_suffix(".txt").read_text()).split()
            heard = normalize(llm.transcribe(path).text).split()
            edits = SequenceMatcher(None, said, heard, autojunk=False).get_opcodes()
            errors += sum(max(end - start, to - at) for kind, start, end, at, to in edits if kind != "equal")
            words += len(said)
    return errors / words


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="English prose, to cut into passages and embed")
    parser.add_argument("--transcripts", type=Path, help=".wav files, each with a .txt of what is said")
    args = parser.parse_args()
    if not (args.text or args.transcripts):
        parser.error("give --text, --transcripts or both")
    if args.text:
        for name, cosine in least_cosines(args.text.read_text()).items():
            print(f"The least cosine to float32 in {name}: {cosine:.5f}")
    if args.transcripts:
        print(f"Word errors: {word_error_rate(args.transcripts):.1%}")


if __name__ == "__main__":
    main()
