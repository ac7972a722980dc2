"""This is the only conftest that the run without PyTorch loads."""

import pytest

from graphreplay.tuning import TUNING, UNTIMED


@pytest.fixture(autouse=True)
def _timing_decides_nothing(monkeypatch):
    for name, value in UNTIMED.items():
        monkeypatch.setattr(TUNING, name, value)
