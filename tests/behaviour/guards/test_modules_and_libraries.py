"""State in other modules and in the standard library is guarded, or else the call falls back."""

import decimal
import logging
import os
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import CALLS, counts, expect_fallbacks, kinds
from helpers.sources import PRELUDE, follows, program

import graphreplay as gr

# name: (setup, read, change). The module `settings` has GAIN = 1.0.
SET_GAIN = "sys.modules['settings'].GAIN = 2.0"
MODULES = {
    "import_module": ("", "importlib.import_module(spelled('sgnittes')).GAIN", SET_GAIN),
    "__import__": ("KEY = 'settings'", "__import__(KEY).GAIN", SET_GAIN),
    "computed __import__": ("", "__import__(spelled('sgnittes')).GAIN", SET_GAIN),
    "sys.modules": ("KEY = 'settings'", "sys.modules[KEY].GAIN", SET_GAIN),
    "sys.modules.get": ("KEY = 'settings'", "sys.modules.get(KEY).GAIN", SET_GAIN),
    "computed key": ("", "sys.modules[spelled('sgnittes')].GAIN", SET_GAIN),
    "alias of sys.modules": ("from sys import modules as table", "table[spelled('sgnittes')].GAIN", SET_GAIN),
    "own module": ("G = 1.0", "getattr(sys.modules[__name__], 'g'.upper())", "global G; G = 2.0"),
    "resolve_name": ("import pkgutil\nKEY = 'settings:GAIN'", "pkgutil.resolve_name(KEY)", SET_GAIN),
    "computed variable": ("import settings", "getattr(settings, 'gain'.upper())", SET_GAIN),
    "vars of a module": ("import settings", "vars(settings)['gain'.upper()]", SET_GAIN),
    "new variable": ("import settings", "getattr(settings, 'new'.upper(), 1.0)", "settings.NEW = 2.0"),
    "new global": ("", "globals().get('new'.upper(), 1.0)", "global NEW; NEW = 2.0"),
    "submodule": (
        "import settings\nsettings.inner = inner = types.ModuleType('inner')\ninner.G = 1.0",
        "getattr(settings, spelled('renni')).G",
        "inner.G = 2.0",
    ),
    "dunder": ("import settings\nsettings.__scale__ = 1.0", "settings.__scale__", "settings.__scale__ = 2.0"),
    "module __getattr__": (
        "import settings\nG = 1.0\nsettings.__getattr__ = lambda name: G",
        "settings.other",
        "global G; G = 2.0",
    ),
    "module __getattr__ replaced": (
        "import settings\nsettings.__getattr__ = lambda name: 1.0",
        "settings.other",
        "settings.__getattr__ = lambda name: 2.0",
    ),
    "module subclass": (
        "class M(types.ModuleType): G = 1.0\nmodule = M('mine')",
        "module.G",
        "M.G = 2.0",
    ),
    "named like a standard one": ("module = types.ModuleType('code')", "getattr(module, 'G', 1)", "module.G = 2"),
    "imported later": (
        "del sys.modules['settings']",
        "('settings' in sys.modules) + 1",
        "sys.modules['settings'] = abc",
    ),
    "module replaced": (
        "def read():\n    import settings\n    return settings.GAIN",
        "read()",
        "sys.modules['settings'] = Box(GAIN=2.0)",
    ),
    "a library's variable": (
        "KEY = 'argv'\nsys.argv = ['1']",
        "getattr(sys, KEY)[0]",
        "sys.argv = ['2']",
    ),
}

LOG = "log = logging.getLogger('hidden.child'); log.setLevel(0); logging.getLogger('hidden').setLevel(10)"
SET_LEVEL = "logging.getLogger('hidden').setLevel(20)"
STANDARD = {
    "registered as a sequence": (
        "class C: pass",
        "isinstance(C(), collections.abc.Sequence) + 1",
        "collections.abc.Sequence.register(C)",
    ),
    "effective level": (LOG, "log.getEffectiveLevel()", SET_LEVEL),
    "level": (LOG, "log.parent.level", SET_LEVEL),
    "level assigned": (LOG, "log.level + 1", "log.level = 5"),
    "logger looked up": (LOG, "logging.getLogger('hidden').level", SET_LEVEL),
    "root logger": ("logging.root.setLevel(30)", "logging.getLogger().level", "logging.root.setLevel(40)"),
    "child logger": (LOG, "log.parent.getChild('child').level + 1", "log.setLevel(5)"),
    "logging disabled": (LOG, "log.manager.disable + 1", "logging.disable(5)"),
    "handlers": (LOG + "; log.handlers.clear()", "len(log.handlers) + 1", "log.addHandler(logging.NullHandler())"),
    "environment": ("", "os.getenv(spelled('NEDDIH'), 1)", "os.environ['HIDDEN'] = '2'"),
    "expandvars": ("os.environ['HIDDEN'] = '1'", "os.path.expandvars('$HIDDEN')", "os.environ['HIDDEN'] = '2'"),
    "context variable": ("v = contextvars.ContextVar('v')", "contextvars.copy_context().get(v, 1)", "v.set(2)"),
    "decimal context": ("", "decimal.getcontext().prec", "decimal.getcontext().prec = 2"),
    "decimal arithmetic": ("one = decimal.Decimal(1)", "one / 3", "decimal.getcontext().prec = 1"),
    "decimal's alias": ("from decimal import Decimal as D", "D(1) / 3", "decimal.getcontext().prec = 1"),
    "temporary folder": (
        "import tempfile; tempfile.tempdir = '/a'",
        "len(tempfile.gettempdir())",
        "tempfile.tempdir = '/ab'",
    ),
    "thread's name": ("", "len(threading.current_thread().name)", "threading.current_thread().name += '!'"),
    "chain map": ("a = {}; c = collections.ChainMap(a, {'g': 1})", "c['g']", "a['g'] = 2"),
    "counter": ("c = collections.Counter(a=1)", "c.most_common(1)[0][1]", "c['b'] = 2"),
    "queue": ("q = queue.Queue()", "q.qsize() + 1", "q.put(0)"),
    "event": ("e = threading.Event()", "e.is_set() + 1", "e.set()"),
    "configparser": (
        "c = configparser.ConfigParser(); c.read_dict({'s': {'g': 1}})",
        "c['s'].getfloat('g')",
        "c['s']['g'] = '2'",
    ),
    "singledispatch": ("f = functools.singledispatch(lambda v: 1)", "f(0)", "f.register(int, lambda v: 2)"),
    "cached_property": (
        "class C:\n    g = functools.cached_property(lambda self: Box(v=1))\nc = C()",
        "c.g.v",
        "c.g.v = 2",
    ),
    "partial's keywords": ("f = functools.partial(lambda g: g, g=1)", "f()", "f.keywords['g'] = 2"),
    "replace": (
        "D = dataclasses.make_dataclass('D', 'ab'); d = D(Box(g=1), 0)",
        "dataclasses.replace(d, b=1).a.g",
        "d.a.g = 2",
    ),
    "enum by value": ("class E(enum.Enum): A = 1\nE.A.g = 1", "E(1).g", "E.A.g = 2"),
    "abstract class": ("class A(abc.ABC): pass\nclass B: pass", "isinstance(B(), A) + 1", "A.register(B)"),
    "subclasses": ("class A: pass", "len(A.__subclasses__()) + 1", "global B; B = type('B', (A,), {})"),
    "exception's arguments": ("e = ValueError(1)", "e.args[0]", "e.args = (2,)"),
    "time zone": (
        "import datetime as d\nt = d.datetime(2020, 1, 1, 5, tzinfo=d.timezone.utc)",
        "t.hour",
        "global t; t = t.astimezone(d.timezone(d.timedelta(hours=1)))",
    ),
    "generator's attribute": ("class R(random.Random): pass\nr = R(); r.g = 1", "r.g", "r.g = 2"),
    "copy of a generator": (
        "r = np.random.default_rng(0)",
        "r.bit_generator.state['state']['state'] % 997",
        "r.random()",
    ),
    "numpy's settings": (
        "np.set_printoptions(precision=8)",
        "np.get_printoptions()['precision']",
        "np.set_printoptions(precision=3)",
    ),
    "strings in an array": ("a = np.array(['1' * 20], dtype='T')", "a[0][0]", "a[0] = '2' * 20"),
    "level's name": ("logging.addLevelName(7, 'a')", "len(logging.getLevelName(7))", "logging.addLevelName(7, 'ab')"),
    "default factory": (
        "d = collections.defaultdict(lambda: 1)",
        "d.default_factory()",
        "d.default_factory = lambda: 2",
    ),
    "numpy's errors": ("np.seterr(divide='warn')", "len(np.geterr()['divide'])", "np.seterr(divide='ignore')"),
    "generator's state": ("random.seed(0)", "random.getstate()[1][-1]", "random.random()"),
    "buffer's attribute": ("class S(bytearray): pass\ns = S(); s.g = 1", "s.g", "s.g = 2"),
    "file's attribute": ("import io\nclass S(io.StringIO): pass\ns = S(); s.g = 1", "s.g", "s.g = 2"),
    "reference's attribute": ("class S(weakref.ref): pass\ns = S(Box); s.g = 1", "s.g", "s.g = 2"),
    "cached function's attribute": ("s = functools.cache(int); s.g = 1", "s.g", "s.g = 2"),
    "gradient": (
        "p = torch.ones(1, requires_grad=True)",
        "(getattr(p, spelled('darg')) is None) + 1",
        "p.grad = torch.ones(1)",
    ),
    "evicted entry": (
        "@functools.lru_cache(1)\ndef f(n): return made.pop()\nmade = [3.0, 2.0, 1.0]",
        "f(0)",
        "f(1), f(0)",
    ),
    "entry cleared and made anew": (
        "@functools.lru_cache(2)\ndef f(n): return made.pop()\nmade = [3.0, 2.0, 1.0]",
        "f(0)",
        "f.cache_clear(), f(0)",
    ),
}

# name: (setup, read, the kind of reason)
REFUSED = {
    "spawned generator": ("r = np.random.default_rng(0)", "r.spawn(1)[0].random()", "host_random"),
    "cache statistics": ("f = functools.cache(abs)", "f(1) + f.cache_info().hits", "opaque_state"),
    "size of the environment": ("", "len(os.environ)", "io"),
    "warning": ("", "warnings.warn('careful') or 1", "io"),
    "finalizer": ("", "weakref.finalize(Box(), int) and 1", "io"),
    "exit handler": ("import atexit", "atexit.register(int) and 1", "io"),
    "signal": ("import signal", "signal.raise_signal(signal.SIGWINCH) or 1", "io"),
    "recursion limit": ("", "sys.getrecursionlimit() > 0", "ambient"),
    "use of resources": ("import resource", "resource.getrusage(0).ru_maxrss > 0", "opaque_state"),
    "traced memory": ("import tracemalloc", "len(tracemalloc.get_traced_memory())", "opaque_state"),
    "collector": ("import gc", "gc.isenabled() + 1", "ambient"),
    "signal handler": ("import signal", "callable(signal.getsignal(signal.SIGINT))", "ambient"),
    "caller's variables": ("", "(sys._getframe().f_back.f_locals is not None) + 1", "opaque_state"),
    "locale": ("import locale", "len(locale.localeconv())", "ambient"),
    "all context variables": ("", "len(contextvars.copy_context().keys()) + 1", "opaque_state"),
    "log level set": (LOG, "log.setLevel(5) or 1", "ambient"),
    "extension object": ("import hashlib; h = hashlib.md5()", "h.update(b'a') or h.digest()[0]", "opaque_state"),
    "any variable of any module": ("G = 1", "getattr(sys.modules[__name__[:]], 'g'.upper())", "opaque_state"),
}


@pytest.fixture(autouse=True)
def _process_state(monkeypatch):
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(tempfile, "tempdir", tempfile.tempdir)
    monkeypatch.setattr(threading.current_thread(), "name", "main")
    level = logging.root.level
    with decimal.localcontext(), np.printoptions(), np.errstate():
        yield
    os.environ.pop("HIDDEN", None)
    logging.root.setLevel(level)
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("name", [*MODULES, *STANDARD])
def test_modules_and_the_standard_library(graphed, rand, install, name):
    install("GAIN = 1.0", "settings")
    module = install(program(*(MODULES | STANDARD)[name]))
    follows(graphed(module.step), module.step, module.change, rand)


@pytest.mark.parametrize("name", REFUSED)
def test_what_no_guard_can_repeat_runs_plainly(graphed, rand, install, name):
    setup, read, kind = REFUSED[name]
    plain, module = (install(program(setup, read, "pass"), each) for each in ("plain", "application"))
    fast = graphed(module.step)
    with expect_fallbacks(kind):
        for _ in range(CALLS):
            x = rand()
            assert torch.equal(fast(x), plain.step(x))
    assert kinds(fast) == [kind] and gr.report(fast).reasons[0].file == module.__file__


def test_the_number_of_threads(graphed, rand, install):
    module = install(program("", "threading.active_count()", "pass"))
    with ThreadPoolExecutor(1) as pool:
        follows(graphed(module.step), module.step, lambda: pool.submit(int).result(), rand)


def test_a_tensor_in_a_module_that_is_looked_up(graphed, rand, install):
    settings = install("", "settings")
    settings.WEIGHT = rand()
    module = install(PRELUDE + "def step(x): return x * importlib.import_module('settings').WEIGHT")
    follows(graphed(module.step), module.step, lambda: setattr(settings, "WEIGHT", rand()), rand)


@pytest.mark.parametrize("read", ["importlib.import_module('late').GAIN", "imported().GAIN", "cached().GAIN"])
def test_state_that_the_capture_itself_brings_in(graphed, rand, install, monkeypatch, tmp_path, read):
    (tmp_path / "late.py").write_text("GAIN = 1.0")
    monkeypatch.syspath_prepend(tmp_path)
    setup = "def imported():\n    import late\n    return late\ncached = functools.cache(lambda: Box(GAIN=1.0))"
    module = install(program(setup, read, f"{read} = 2.0"))
    try:
        follows(graphed(module.step, warmup=0), module.step, module.change, rand)
    finally:
        sys.modules.pop("late", None)


@pytest.mark.parametrize("size", [None, 4])
def test_a_discarded_capture_leaves_older_cache_entries(graphed, rand, install, size):
    text = f"table = functools.lru_cache({size})(lambda n, on: torch.randn(4, device=on))\n"
    module = install(PRELUDE + text + "def step(x): return x * table(1, x.device)")
    older, fast = module.table(0, device := rand().device), graphed(module.step, warmup=0)
    for _ in range(CALLS):
        x = rand()
        assert torch.equal(fast(x), module.step(x))
    assert module.table(0, device) is older and counts(fast)[1] > 2


@pytest.mark.parametrize("who", ["threading.get_ident()", "threading.get_native_id()", "threading.current_thread()"])
def test_state_kept_by_thread(graphed, rand, install, who):
    module = install(program(f"gains = {{}}\ndef enter(gain): gains[{who}] = gain", f"gains[{who}]", "pass"))
    fast = graphed(module.step)
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        pools = {2: first, 3: second}
        for gain, pool in pools.items():
            pool.submit(module.enter, gain).result()
        for gain, pool in pools.items():
            replays = counts(fast)[1]
            for _ in range(CALLS):
                x = rand()
                assert torch.equal(pool.submit(fast, x).result(), x * gain)
            assert counts(fast)[1] > replays


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_process_id_after_a_fork():
    fast, x = gr.graphed(lambda x: (x + 1, os.getpid()), backend="rehearsal", strict=True), torch.ones(2)
    assert {fast(x)[1] for _ in range(CALLS)} == {os.getpid()} and counts(fast)[1]
    if (child := os.fork()) == 0:
        try:
            os._exit(fast(x)[1] != os.getpid())
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_the_exception_that_the_caller_is_handling(graphed, rand):
    fast = graphed(lambda x: x * (2 if sys.exc_info()[0] else 3))
    for _ in range(CALLS):
        assert torch.equal(fast(x := rand()), x * 3)
    assert counts(fast)[1]
    try:
        raise KeyError
    except KeyError:
        assert torch.equal(fast(x), x * 2)
