import pytest

from ampcourse.doctor.inspector import Inspector


@pytest.fixture(autouse=True)
def doctors_own_errors_are_raised(request, monkeypatch):
    """A user gets a note about them. In a test, that would hide a bug."""

    def raise_it(self, error):
        raise error

    if "with_a_note" not in request.node.name:
        monkeypatch.setattr(Inspector, "note_own_error", raise_it)
