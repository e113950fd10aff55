import itertools

import pytest
from tuning.scripted import Scripted


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """Makes a scripted machine, with a search folder of its own. The last one made is the one that keeps the time."""
    numbers = itertools.count()
    return lambda **script: Scripted(tmp_path / f"search-{next(numbers)}", **script).install(monkeypatch)
