"""Writes models as Ollama stores them."""

import json
from hashlib import sha256


def store_model(store, name, **layers):
    """`name` is HOST/OWNER/MODEL/TAG. Each layer is bytes, a text, or what is written as JSON."""
    listed = []
    for kind, given in layers.items():
        text = given if isinstance(given, str | bytes) else json.dumps(given)
        digest = sha256(content := text if isinstance(text, bytes) else text.encode()).hexdigest()
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        (store / "blobs" / f"sha256-{digest}").write_bytes(content)
        media_type = f"application/vnd.ollama.image.{kind}"
        listed.append({"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(content)})
    (manifest := store / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return manifest
