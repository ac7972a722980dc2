"""Guards raise nothing, and run none of the user's code, whatever the state in reach."""

import pytest
import torch
from helpers import CALLS, counts, kinds
from helpers.sources import PRELUDE, follows, load, program

HOSTILE = """
armed = False
def fail(*_):
    if armed:
        raise RuntimeError("only a guard would call this")
"""
DEEP = "def deep(wrap, end):\n    for _ in range(5000):\n        end = wrap(end)\n    return end\n"
LAST = "def last(at, into):\n    for _ in range(5000):\n        at = into(at)\n    return at\n"


def hostile(base, method, value="fail"):
    return f"{HOSTILE}class H({base}):\n    {method} = {value}\n"


# name: (setup, read, change)
REPLAYED = {
    "masked array's data": ("a = np.ma.array([1., 2., 3.], mask=[0, 0, 1])", "a.sum()", "a[0] = 5"),
    "masked array's mask": ("a = np.ma.array([1., 2., 3.], mask=[0, 0, 1])", "a.sum()", "a[0] = np.ma.masked"),
    "matrix": ("a = np.ones((1, 2)).view(np.matrix)", "a[0, 0]", "a[0, 0] = 2"),
    "record array": ("a = np.rec.array([(1.0, 2)], names='g,n')", "a.g[0]", "a.g[0] = 2"),
    "array subclass's attribute": ("class A(np.ndarray): pass\na = np.ones(1).view(A); a.g = 1", "a.g", "a.g = 2"),
    "array subclass's methods": (
        hostile("np.ndarray", "tobytes = copy = ravel") + "a = np.ones(1).view(H); armed = True",
        "a[0]",
        "a[0] = 2",
    ),
    "tensors as keys": ("k = torch.ones(3); d = {k: 1, torch.ones(3): 5}", "d[k]", "d[k] = 2"),
    "tensor key replaced": ("d = {torch.ones(3): 1}", "sum(d.values())", "d.clear(); d[torch.ones(3)] = 2"),
    "tensors in tuple keys": ("d = {(torch.ones(3), 0): 1}", "sum(d.values())", "d.clear(); d[torch.ones(3), 0] = 2"),
    "tensors in a set": ("s = {torch.ones(3)}", "sum(map(len, s))", "s.clear(); s.add(torch.ones(4))"),
    "tensor key of a cache": (
        "k = torch.ones(3); f = functools.lru_cache(2)(lambda t: Box(g=1))",
        "f(k).g",
        "f(k).g = 2",
    ),
    "deep tuple": (
        DEEP + LAST + "t = deep(lambda v: (v,), 1)",
        "last(t, operator.itemgetter(0))",
        "global t; t = deep(lambda v: (v,), 2)",
    ),
    "deep list": (
        DEEP + LAST + "end = [1]; t = deep(lambda v: [v], end)",
        "last(t, operator.itemgetter(0))[0]",
        "end[0] = 2",
    ),
    "deep object": (
        DEEP + LAST + "end = Box(g=1); t = deep(lambda v: Box(next=v), end)",
        "last(t, operator.attrgetter('next')).g",
        "end.g = 2",
    ),
    "huge number": ("n = 10 ** 5000", "n % 7", "global n; n += 1"),
    **{
        f"{method} of {base}": (
            hostile(base, method) + "state = [H(), 1]; armed = True",
            "state[1]",
            "global armed; armed = False; state[:] = [H(), 2]; armed = True",
        )
        for base in ("object", "dict", "list", "set", "tuple", "float", "collections.OrderedDict", "threading.local")
        for method in ("__eq__", "__repr__", "__getattr__", "__getattribute__", "__len__ = __iter__ = __bool__")
    },
    **{
        f"__class__ of {base}": (
            hostile(base, "__class__", "property(fail)") + "state = [H(), 1]; armed = True",
            "state[1]",
            "state[:] = [H(), 2]",
        )
        for base in ("object", "dict", "list", "bytearray", "set")
    },
    **{
        f"{method} of a value": (
            hostile("float", f"__slots__ = (); {method}") + "state = [H(1), 1]; armed = True",
            "state[1]",
            "state[:] = [H(2), 2]",
        )
        for method in ("__eq__", "__repr__ = __str__ = __format__")
    },
    **{
        f"__hash__ in {container}": (
            f"{HOSTILE}class H:\n    def __hash__(self): return fail() or 1\nc = {container}; g = 1; armed = True",
            "len(c) * g",
            "global g; g = 2",
        )
        for container in ("{H(): 0}", "{H()}")
    },
    "__hash__ of a key whose value changes": (
        f"{HOSTILE}class H:\n    def __hash__(self): return fail() or 1\nk = H(); c = {{k: 1}}; armed = True",
        "sum(c.values())",
        "global armed; armed = False; c[k] = 2; armed = True",
    ),
    "lazy module": (
        hostile("types.ModuleType", "__getattribute__") + "state = [H('lazy'), 1]; armed = True",
        "state[1]",
        "state[1] = 2",
    ),
    "dead weak proxy": ("state = [weakref.proxy(Box()), 1]", "state[1]", "state[1] = 2"),
    "closed file": ("f = open(__file__); f.close(); state = [f, 1]", "state[1]", "state[1] = 2"),
    "methodcaller's argument": (
        hostile("object", "__repr__") + "state = [operator.methodcaller('f', H()), 1]; armed = True",
        "state[1]",
        "state[1] = 2",
    ),
}
OPAQUE = {
    "unhashable class": (
        "class M(type):\n    def __eq__(cls, other): return cls is other\nclass C(metaclass=M): pass\nc = C(); c.g = 1",
        "c.g",
        "c.g = 2",
    ),
    "unhashable class in a list": (
        "class M(type):\n    def __eq__(cls, other): return cls is other\n"
        "class C(list, metaclass=M): pass\nc = [C(), 1]",
        "c[0].count(0) + c[1]",
        "c[:] = [C(), 2]",
    ),
    "metaclass's __getattr__": (
        hostile("type", "__getattr__") + "class C(metaclass=H): pass\nc = C(); c.g = 1; armed = True",
        "c.g",
        "c.g = 2",
    ),
    "__hash__ in an ordered dict": (
        f"{HOSTILE}class H:\n    def __hash__(self): return fail() or 1\nc = collections.OrderedDict({{H(): 0}})",
        "len(c) + armed",
        "global armed; armed = True",
    ),
    "__dict__ that raises": (
        hostile("object", "__dict__", "property(fail)") + "h = H(); h.g = 1; armed = True",
        "h.g",
        "h.g = 2",
    ),
    "detached file": (
        "import io; f = io.TextIOWrapper(io.BytesIO()); f.detach(); state = [f, 1]",
        "state[1]",
        "state[1] = 2",
    ),
    "released memoryview": ("m = memoryview(b'a'); state = [m, 1]", "state[1]", "m.release(); state[1] = 2"),
}
OPAQUE_ONCE_CHANGED = ("__hash__ in an ordered dict", "released memoryview")


@pytest.mark.parametrize("name", [*REPLAYED, *OPAQUE])
def test_state_in_reach(graphed, rand, monkeypatch, tmp_path, name):
    module = load(monkeypatch, tmp_path, "application", program(*(REPLAYED | OPAQUE)[name]))
    after = "opaque_state" if name in OPAQUE else None
    before = None if name in OPAQUE_ONCE_CHANGED else after
    try:
        follows(graphed(module.step), module.step, module.change, rand, before, after)
    finally:
        module.armed = False


def test_guards_run_no_special_method(graphed, rand, monkeypatch, tmp_path):
    text = """
class Counted:
    def __hash__(self): return seen("hash") or 1
    def __eq__(self, other): return seen("eq") or self is other
    def __repr__(self): return seen("repr") or ""
    def __getattr__(self, name): raise AttributeError(seen(name))
calls = []
seen = calls.append
cached = functools.lru_cache(4)(lambda key: 0)
state = [{Counted(): 0}, {Counted()}, Counted(), cached]
cached(Counted())
def step(x): return x * len(state)
"""
    module = load(monkeypatch, tmp_path, "application", PRELUDE + text)
    module.calls.clear()
    fast = graphed(module.step)
    for _ in range(3 * CALLS):
        x = rand()
        assert torch.equal(fast(x), x * 4)
    assert counts(fast)[1] > CALLS and module.calls == []


def test_an_argument_of_a_class_that_cannot_be_hashed(graphed, rand):
    class Comparable(type):
        def __eq__(cls, other):
            return cls is other

    class Options(metaclass=Comparable):
        scale = 2

    fast, options = graphed(lambda x, options: x * options.scale), Options()
    with pytest.warns(match="the class Options cannot be hashed"):
        for options.scale in range(CALLS):
            x = rand()
            assert torch.equal(fast(x, options), x * options.scale)
    assert kinds(fast) == ["opaque_state"]
