import pytest


@pytest.fixture
def backend_in_environment(_same_start, backend, monkeypatch):
    """For wrappers that are not made by the `graphed` fixture, and so are given no backend."""
    monkeypatch.setenv("GRAPHREPLAY_BACKEND", backend)
