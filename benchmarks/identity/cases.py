"""The models and training steps whose bits are compared."""

from benchmarks.devices import DEVICES
from benchmarks.identity.architectures import ARCHITECTURES, DTYPES
from benchmarks.identity.comparison import compare, force_passes
from benchmarks.identity.steps import compare_steps
from benchmarks.training.workloads import WORKLOADS as STEPS
from benchmarks.workloads import WORKLOADS, Decoding, Workload

MODELS = WORKLOADS | ARCHITECTURES
CASES = [*STEPS, *MODELS]
WORKLOAD_INPUTS, ARCHITECTURE_INPUTS, SMOKE_INPUTS = 200, 36, 4


def input_count(name, device):
    if device == "cpu":
        return SMOKE_INPUTS
    return WORKLOAD_INPUTS if name in WORKLOADS else ARCHITECTURE_INPUTS


def first_logits(decoding):
    """Graphs that are compared share one cache, so each call resets it. Logits show errors that a token hides."""

    def function(ids):
        decoding.reset()
        return decoding.logits(ids)

    return Workload(function, decoding.make_input)


def compare_case(name, dtype, device_name, turn):
    """Nothing is timed, so it takes no turn."""
    force_passes()
    device, count = DEVICES[device_name], input_count(name, device_name)
    if name in STEPS:
        return compare_steps(name, device_name, count, device.graphreplay_backend)
    workload = MODELS[name](device_name, dtype=DTYPES[dtype]) if dtype else MODELS[name](device_name)
    return compare(first_logits(workload) if isinstance(workload, Decoding) else workload, count, device)
