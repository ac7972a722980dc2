"""This is the only conftest that the run without PyTorch loads."""

import math

import pytest

from graphreplay.frameworks.adapted import rewiring


@pytest.fixture(autouse=True)
def _every_rewired_graph_stays(monkeypatch):
    monkeypatch.setattr(rewiring, "MARGIN", math.inf)
