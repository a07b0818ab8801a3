"""Runs llama.cpp's converter many times in one process, with each of a JSON list of argument lists.

It knows tokenizers only by their hashes, so every model's is written as byte-level and split as GPT-2's.
"""

import json
import sys
import traceback

import conversion
import convert_hf_to_gguf


def with_tiny_tokenizer(*arguments, **options):
    kind = conversion.get_model_class(*arguments, **options)
    kind.no_mtp = False  # An earlier run may have set it.
    for each in (kind, getattr(kind, "Ministral3Model", kind)):
        each.set_vocab = conversion.TextModel._set_vocab_gpt2
        each.get_vocab_base_pre = lambda *_: "gpt-2"
    return kind


def with_published_keys(folder, is_mistral_format, load=conversion.ModelBase.load_hparams):
    """The converter needs some keys that this release of transformers drops."""
    given = json.loads((folder / "config.json").read_text())
    # Those of Nemotron-H come with their own code, so transformers adds no defaults to them.
    return given if "auto_map" in given else given | load(folder, is_mistral_format)


conversion.ModelBase.load_hparams = staticmethod(with_published_keys)
convert_hf_to_gguf.get_model_class = with_tiny_tokenizer
for arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = arguments
    try:
        convert_hf_to_gguf.main()
    except (Exception, SystemExit) as error:
        print(f"{arguments[0]}: {traceback.format_exception(error)[-2:]}")
