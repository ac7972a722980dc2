"""One check's process: start up, wait for the deadline to arrive on standard input, run, write the row."""

import faulthandler
import gc
import importlib
import json
import sys
import time
import traceback
import warnings
from pathlib import Path

import graphreplay as gr
from benchmarks.stress.catalogue import CHECKS
from benchmarks.stress.rig import Rig


def main(name, device, path):
    faulthandler.enable()
    warnings.simplefilter("ignore", gr.FallbackWarning)
    check, rig = CHECKS[name], Rig(device)
    function = getattr(importlib.import_module(f"benchmarks.stress.{check.module}"), check.function)
    try:
        rig.warm_up()
        # Collections then skip PyTorch's own objects, which would take most of their time.
        gc.collect()
        gc.freeze()
        rig.deadline = float(sys.stdin.readline())
        # Shows where a hang is, just before the supervisor ends it.
        faulthandler.dump_traceback_later(max(rig.deadline - time.time() - 1, 0.1))
        function(rig, *check.arguments)
    except Exception as error:
        traceback.print_exc()
        rig.faults.append(f"{type(error).__name__}: {error}")
    Path(path).write_text(json.dumps({"summary": rig.summary, "figures": rig.figures, "faults": rig.faults}))


if __name__ == "__main__":
    main(*sys.argv[1:])
