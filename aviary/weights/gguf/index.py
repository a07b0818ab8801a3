"""Indexes where a GGUF file's tensors are, and how many bits each weight takes once loaded."""

import hashlib
from collections.abc import Mapping
from typing import Any

from aviary.weights.gguf.header import Header

# Bits for each weight once it is loaded, and 0 for plain. Other quantized types are rounded to Q8_0.
_BITS = {"F32": 0, "F16": 0, "BF16": 0, "Q4_0": 4.5, "Q4_1": 5, "Q5_0": 5.5, "Q5_1": 6, "MXFP4": 4.25}
_BITS |= {"Q2_K": 6, "Q3_K": 4.5625, "Q4_K": 4.625, "Q5_K": 5.625, "Q6_K": 6.5625}
_Q8_BITS, _SAMPLE = 8.5, 2048


def index_tensors(headers: Mapping[str, Header]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a GGUF model's tensor index, and the `quantization_config` for its config.json.

    The index has each tensor's file, type, offset and shape, under its GGUF name. The config has each
    quantized tensor's bits per weight once loaded, and a digest of samples of the weights.
    """
    files, entries, bits, digest = {}, {}, {}, hashlib.sha256()
    for file, header in headers.items():
        for name, (kind, shape, offset, content) in header.tensors.items():
            digest.update(name.encode() + content[:_SAMPLE] + content[-_SAMPLE:])
            files[name], entries[name] = file, {"type": kind, "offset": offset, "shape": shape}
            if own := _BITS.get(kind, _Q8_BITS):
                bits[name] = own
    quantization = {"quant_method": "gguf", "bits": bits, "digest": digest.hexdigest()}
    return {"weight_map": files, "tensors": entries}, quantization
