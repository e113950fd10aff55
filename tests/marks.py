import pytest


def slow(*values):
    """A further case of a promise that `make test` already checks. It runs with `make test-slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)
