"""Every file that Aviary reads back is tried with every damage.

No damage opens the service, lifts a limit or changes an answer. A cache is made again, and users' data is
named and left as it is. Each module in `cases` has `CASES`, which maps a format's name, and perhaps a file's
after a space, to a function that takes a damage and pytest's `request`.
"""

import pkgutil
from importlib import import_module

import pytest

from tests.damage import cases
from tests.damage.damages import DAMAGES

CASES = {
    name: case
    for module in pkgutil.iter_modules(cases.__path__)
    for name, case in import_module(f"{cases.__name__}.{module.name}").CASES.items()
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", CASES)
def test_a_damaged_file_does_no_harm(name, damage, request):
    CASES[name](damage, request)
