"""The folder that stands for a checkpoint with changed settings. It is made again."""

from aviary.weights.config_overrides import with_overrides


def changed_config(damage, request):
    tiny, changes = request.getfixturevalue("tiny"), {"max_position_embeddings": 99}
    request.getfixturevalue("monkeypatch").setenv("AVIARY_CACHE", str(request.getfixturevalue("tmp_path")))
    before = (path := with_overrides(tiny, changes) / "config.json").read_bytes()
    damage(path)
    assert (with_overrides(tiny, changes) / "config.json").read_bytes() == before


CASES = {"overrides-v1": changed_config}
