import pytest

from ampcourse.training import logbook


@pytest.fixture
def no_pictures(monkeypatch):
    """Drawing the curves takes longer than an epoch of these problems."""
    monkeypatch.setattr(logbook, "find_spec", lambda name: None)
