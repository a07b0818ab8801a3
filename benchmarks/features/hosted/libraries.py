"""The peers for embeddings, reranking, speech and images: libraries, which are called with no HTTP.

Each loader takes a checkpoint's folder and the number of cores. It returns a function for each of the
library's good settings, which answers a Work.
"""

import base64
import io
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.features.hosted.replies import count_results, count_tokens, count_words, total

_DTYPES = ("float32", "bfloat16")  # Which is faster depends on the processor.


def embedders(folder, _):
    from sentence_transformers import SentenceTransformer
    from transformers import AutoModel

    def read_texts(bodies):
        return [text for body in bodies for text in body["input"]]

    return _encoders(folder, SentenceTransformer, "encode", AutoModel, read_texts, ["A text."])


def rerankers(folder, _):
    from sentence_transformers import CrossEncoder
    from transformers import AutoModelForSequenceClassification as Classifier

    def read_pairs(bodies):
        return [[body["query"], document] for body in bodies for document in body["documents"]]

    return _encoders(folder, CrossEncoder, "predict", Classifier, read_pairs, [["A query?", "A text."]])


def _encoders(folder, wrapper, method, plain_class, read_inputs, example):
    """Load sentence-transformers' `wrapper` in each precision, and `plain_class` for OpenVINO."""
    import openvino
    from transformers import AutoTokenizer

    runs = {}
    for dtype in _DTYPES:
        model = wrapper(folder, model_kwargs={"dtype": dtype})
        runs[f"sentence-transformers, {dtype}"] = partial(getattr(model, method), batch_size=8)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenize = partial(tokenizer, padding=True, truncation=True, max_length=model.max_seq_length)
    plain = plain_class.from_pretrained(folder, return_dict=False)
    converted = openvino.convert_model(plain, example_input=dict(tokenize(example, return_tensors="pt")))
    compiled = openvino.compile_model(converted, "CPU")

    def on_openvino(inputs):
        """Run small batches of inputs of like length, which need little padding."""
        ordered, size = sorted(inputs, key=lambda each: len(str(each))), 4 if len(inputs) >= 100 else 1
        batches = (ordered[start : start + size] for start in range(0, len(ordered), size))
        return [row for batch in batches for row in compiled(dict(tokenize(batch, return_tensors="np")))[0]]

    def answer(run, _, bodies):
        return count_results(run(read_inputs(bodies)))

    return {name: partial(answer, run) for name, run in (runs | {"OpenVINO": on_openvino}).items()}


def transcribers(folder, cores):
    """Load faster-whisper at its fastest: greedy, in int8, and with no retries."""
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    with tempfile.TemporaryDirectory() as converted:
        TransformersConverter(folder, copy_files=["tokenizer.json"]).convert(converted, force=True)
        whole = WhisperModel(converted, compute_type="int8", cpu_threads=cores)
        apart = WhisperModel(converted, compute_type="int8", cpu_threads=1, num_workers=cores)

    def answer(model, threads, _, bodies):
        def transcribe(body):
            segments, _ = model.transcribe(body["file"], beam_size=1, temperature=0)
            return count_words("".join(segment.text for segment in segments))

        with ThreadPoolExecutor(threads) as pool:
            return total(pool.map(transcribe, bodies))

    return {
        "faster-whisper": partial(answer, whole, 1),
        "faster-whisper, batched": partial(answer, BatchedInferencePipeline(whole), 1),
        "faster-whisper, a core each": partial(answer, apart, cores),
    }


def image_readers(folder, _):
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(folder)

    def answer(model, _, bodies):
        [body] = bodies
        picture, question = body["messages"][0]["content"]
        message = {"role": "user", "content": [{"type": "image"}, question]}
        content = base64.b64decode(picture["image_url"]["url"].partition(",")[2])
        inputs = processor(
            text=processor.apply_chat_template([message], add_generation_prompt=True),
            images=[Image.open(io.BytesIO(content))],
            do_image_splitting=picture["image_url"]["detail"] != "low",
            return_tensors="pt",
        )
        [tokens] = model.generate(**inputs, max_new_tokens=body["max_tokens"])
        return count_tokens(prompt := inputs["input_ids"].shape[1], len(tokens) - prompt)

    load = partial(AutoModelForImageTextToText.from_pretrained, folder)
    return {f"transformers, {dtype}": partial(answer, load(dtype=dtype)) for dtype in _DTYPES}
