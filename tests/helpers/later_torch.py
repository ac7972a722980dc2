"""Making PyTorch 2.11 take our branches for later releases, and do what their sources say they do around a capture.

This shows that those branches run. Only a run on such a release shows that they are right for it.
"""

from types import SimpleNamespace

import pytest
import torch

from graphreplay.driver import streams
from graphreplay.frameworks.torch import private

RELEASES = ("2.12", "2.14")  # the first stands for 2.13 too, and the second for all after it


def set_up_a_generator(*_):
    with streams.relaxed(), torch.cuda.stream(torch.cuda.default_stream()), private.untraced():
        torch.zeros(1, device="cuda")
        torch.cuda.default_stream().synchronize()


def imitate(monkeypatch, release):
    if private.VERSION != (2, 11):
        pytest.skip("imitates later releases on PyTorch 2.11")

    class Graph(torch.cuda.CUDAGraph):
        has_ended = False

        def capture_begin(self, *args, **kwargs):
            super().capture_begin(*args, **kwargs)
            if release == "2.12":
                set_up_a_generator()

        def capture_end(self):
            assert not self.has_ended, "a second end miscounts the open captures"
            self.has_ended = True
            super().capture_end()

        def reset(self):
            super().reset()
            torch._C._cuda_clearCublasWorkspaces()  # of all streams, where they free those of one

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(private, "DRIVER_CAN_CAPTURE", False)
    monkeypatch.setattr(private, "IS_TESTED_ON_GPU", False)
    if release == "2.14":
        set_up, generator = private.set_up_generators, SimpleNamespace(philox_state=set_up_a_generator)
        monkeypatch.setattr(private, "CAPTURE_FINDS_GENERATORS", True)
        monkeypatch.setattr(private, "set_up_generators", lambda generators: set_up([generator] * len(generators)))
        # 2.11 cannot find them by itself.
        monkeypatch.setattr(
            private, "register_generators", lambda graph, generators: [*map(graph.register_generator_state, generators)]
        )
