"""Every file that Aviary reads back is tried with every damage.

No damage opens the service, lifts a limit or changes an answer. A cache is made again, and users' data is
named and left as it is. Each module in `cases` has `CASES`, which maps a format's name, and perhaps a file's
after a space, to a function that takes a damage and pytest's `request`.
"""

import pkgutil
import re
from importlib import import_module

import pytest

from tests.damage import cases
from tests.damage.damages import DAMAGES
from tests.support.paths import ROOT

CASES = {
    name: case
    for module in pkgutil.iter_modules(cases.__path__)
    for name, case in import_module(f"{cases.__name__}.{module.name}").CASES.items()
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", CASES)
def test_a_damaged_file_does_no_harm(name, damage, request):
    CASES[name](damage, request)


# Names in the source that have a version, and no case.
NOT_READ_BACK = {
    **dict.fromkeys(("deepseek-v3", "llama-v3"), "It names a tokenizer in GGUF files."),
    "batch-v1": "It holds only locks.",
    "services-v1": "A running service's record. One that does not parse is passed over.",
    **dict.fromkeys(("models-v2", "models-v3", "state-v1", "state-v2"), "It lies in Ray's memory."),
    **dict.fromkeys(("service-v1", "usage-v1"), "It has no checksum. tests/compatibility damages it."),
    **dict.fromkeys(("packed-v1", "gguf-v1", "jax-v1"), "An earlier release's cache, which is only deleted."),
}


def test_no_format_is_left_out():
    source = "".join(path.read_text() for path in (ROOT / "aviary").rglob("*.py"))
    formats = set(re.findall(r'"([a-z0-9]+-v\d+)["/]', source))
    assert len(formats) > 15
    assert formats - {name.split()[0] for name in CASES} - NOT_READ_BACK.keys() == set()
