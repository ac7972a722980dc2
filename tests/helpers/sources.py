"""Programs given as source text, run as modules from a checkout or from site-packages."""

import importlib.util
import sys
import textwrap
import types

import torch

import graphreplay as gr
from helpers import CALLS, expect_fallbacks

PRELUDE = """
import abc, builtins, collections, configparser, contextvars, copy, dataclasses, decimal, enum, functools, importlib
import inspect, json, logging, operator, os, pickle, queue, random, string, sys, threading, types, warnings, weakref
import numpy as np
import torch

class Box:
    def __init__(self, **fields):
        for name, value in fields.items():
            setattr(self, name, value)

def spelled(text):
    return text[::-1]
"""


def load(monkeypatch, folder, name, text):
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / f"{name}.py"
    file.write_text(textwrap.dedent(text))
    spec = importlib.util.spec_from_file_location(name, file)
    module = types.ModuleType(name)
    vars(module).update(__file__=str(file), __spec__=spec)
    monkeypatch.setitem(sys.modules, name, module)
    exec(compile(file.read_text(), file, "exec"), vars(module))
    return module


def program(setup, read, change):
    """`read` is an expression for a number, which the statement `change` alters."""
    return "\n".join(
        [PRELUDE, textwrap.dedent(setup), f"def step(x):\n    return x * float({read})", f"def change():\n    {change}"]
    )


def follows(fast, plain, change, rand, before=None, after=None):
    """Both agree around the change. `before` and `after` it, the graphed one replays or has that kind of fallback."""
    probe, results = rand(), []
    with expect_fallbacks(*filter(None, [before, after])):
        for is_changed, fallback in enumerate([before, after]):
            if is_changed:
                change()
            for _ in range(CALLS):
                x, replays = rand(), gr.report(fast).replays
                torch.testing.assert_close(fast(x), plain(x))
            assert gr.report(fast).replays == replays + (not fallback), gr.report(fast)
            results.append(plain(probe))
    assert not torch.equal(*results), "the change makes no difference, so it tests nothing"
