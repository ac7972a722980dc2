"""The manual graphs on raw launches. Run as a script, in a process that never imports PyTorch."""

import sys

import numpy as np
import raw

import graphreplay as gr
from graphreplay.driver.api import call


def graph():
    source, out, stream = raw.Array([1, 2]), raw.Array([0, 0]), raw.Stream()
    for given in (None, stream, stream.handle):
        out.write(0)
        with gr.Graph() as captured:
            with gr.capture(captured, stream=given) as handle:
                raw.launch("scale", out, source, 3, handle)
            assert out.tolist() == [0, 0]
            source.write([4, 5])
            captured.replay(given)
            assert out.tolist() == [12, 15]
            assert "scale" in captured.to_dot()


def static_graph():
    out = raw.Array(np.zeros((2, 3)))

    def run(inputs, stream):
        raw.launch("scale", out, inputs[0], 2, stream)
        return out

    static = gr.StaticGraph(lambda: [raw.Array(np.zeros((2, 3)))], run)
    values = np.arange(36).reshape(6, 6)
    views = [
        lambda each: each.reshape(-1)[6:12].reshape(2, 3),
        lambda each: each[1:3, 2:5],
        lambda each: each[:3, :2].T,
        lambda each: each[:1:-3, ::-2],
        lambda each: np.broadcast_to(each[4, :3], (2, 3)),
    ]
    for view in views:
        assert static(raw.Array(values, view)).tolist() == (2 * view(values)).tolist()
    empty = raw.Array(np.zeros((2, 3)))
    empty.__cuda_array_interface__["data"] = 0, False
    for wrong, message in [(raw.Array([1]), "Input 0 has shape"), (empty, "Input 0 has no data")]:
        try:
            static(wrong)
        except gr.InputError as error:
            assert message in str(error), error
        else:
            raise AssertionError(f"accepted: {message}")

    def allocates_under_capture(inputs):
        if gr.current_capture():
            call("cuMemAlloc", 1024)

    try:
        gr.StaticGraph(list, allocates_under_capture)
    except gr.GraphError as error:
        assert "CAPTURE" in str(error), error
    else:
        raise AssertionError("it allocated during the capture")


def updating_graph():
    updating, stream, other = gr.UpdatingGraph(), raw.Stream(), raw.Stream()
    source, outs = raw.Array([1, 2]), [raw.Array([0, 0]) for _ in range(4)]
    for gain, out in enumerate(outs):
        with updating.capture_guard(stream) as handle:
            raw.launch("scale", out, source, gain, handle)
    assert [out.tolist() for out in outs] == [[gain, 2 * gain] for gain in range(4)]
    assert (updating.instantiations, updating.updates) == (1, 3)
    with updating.capture_guard(stream) as handle, gr.UpdatingGraph().capture_guard(other) as inner:
        raw.launch("scale", outs[0], source, 7, handle)
        raw.launch("scale", outs[1], source, 8, inner)
        gr.current_capture().schedule_synchronize()
    assert [out.tolist() for out in outs[:2]] == [[7, 14], [8, 16]]


graph()
static_graph()
updating_graph()
assert "torch" not in sys.modules
# Exit with a launch in flight.
result = raw.Array([0])
in_flight = gr.StaticGraph(
    lambda: [raw.Array([1])], lambda inputs, stream: raw.launch("slow_copy", result, inputs[0], 2e8, stream)
)
in_flight.run_async(stream=raw.Stream())
print("done")
