"""State that the code reaches without naming it, as by getattr or vars, is guarded."""

import pytest
from helpers.sources import follows, program

# No code that runs contains the word "part", so nothing leads to `leaf` by accident.
TREE = """
leaf = Box(gain=1.0)
root, decoy = Box(part=leaf), Box(part=Box(gain=7.0))
NAME, PATH, roots, yes = "part", "part.gain", [decoy, root], True
"""
# name: (more setup, an expression that reads leaf.gain)
REFLECTION = {
    "name in a variable": ("", "getattr(root, NAME).gain"),
    "computed name": ("", "getattr(root, spelled('trap')).gain"),
    "indexed subject": ("i = 0", "getattr(roots[i + 1], spelled('trap')).gain"),
    "subject chosen first": ("", "getattr(root if yes else decoy, spelled('trap')).gain"),
    "subject chosen last": ("", "getattr(decoy if not yes else root, spelled('trap')).gain"),
    "subject by or": ("", "getattr(root or decoy, spelled('trap')).gain"),
    "name chosen": ("other = 'x'", "getattr(root, NAME if yes else other).gain"),
    "subject from a call": ("def pick(_): return root", "getattr(pick(decoy), spelled('trap')).gain"),
    "subject from a property": (
        "class P:\n    it = property(lambda self: root)\np = P()",
        "getattr(p.it, spelled('trap')).gain",
    ),
    "subject replaced by a later argument": (
        "state = Box(at=root)\ndef move():\n    state.at = decoy\n    return spelled('trap')\n"
        "def read():\n    found = getattr(state.at, move())\n    state.at = root\n    return found",
        "read().gain",
    ),
    "starred": ("", "getattr(*(root, spelled('trap'))).gain"),
    "in a comprehension": ("", "[getattr(each, spelled('trap')) for each in roots][1].gain"),
    "in a loop": (
        "def find(at):\n    for name in PATH.split('.'):\n        at = getattr(at, name)\n    return at",
        "find(root)",
    ),
    "reduce": ("", "functools.reduce(getattr, PATH.split('.'), root)"),
    "map": ("", "next(map(builtins.getattr, [root], [NAME])).gain"),
    "alias": ("fetch = getattr", "fetch(root, spelled('trap')).gain"),
    "through builtins": ("", "builtins.getattr(root, spelled('trap')).gain"),
    "partial": ("fetch = functools.partial(getattr, root)", "fetch(NAME).gain"),
    "weak proxy": ("proxy = weakref.proxy(root)", "getattr(proxy, spelled('trap')).gain"),
    "vars": ("", "vars(root)[NAME].gain"),
    "vars of a choice": ("", "vars(root if yes else decoy)[NAME].gain + 0"),
    "dict": ("", "root.__dict__[NAME].gain"),
    "dict of a choice": ("", "(root if yes else decoy).__dict__[NAME].gain"),
    "dict of an item": ("", "roots[1].__dict__[NAME].gain"),
    "dict by getattr": ("", "getattr(root, '__dict__')[NAME].gain"),
    "getattribute": ("", "root.__getattribute__(spelled('trap')).gain"),
    "getattribute of object": ("", "object.__getattribute__(root, spelled('trap')).gain"),
    "getattribute of super": (
        "class S(Box):\n    def fetch(self): return super().__getattribute__(spelled('trap'))\ns = S(part=leaf)",
        "s.fetch().gain",
    ),
    "forwarding": ("class F:\n    def __getattr__(self, name): return getattr(root, name)\nf = F()", "f.part.gain"),
    "attrgetter": ("fetch = operator.attrgetter(PATH)", "fetch(root)"),
    "new attrgetter": ("", "operator.attrgetter(PATH)(root)"),
    "attrgetter's alias": ("from operator import attrgetter as getter", "getter(PATH)(root)"),
    "methodcaller": ("fetch = operator.methodcaller('__getattribute__', NAME)", "fetch(root).gain"),
    "format": ("TEXT = 'is {0.part.gain}'", "TEXT.format(root)[3:]"),
    "format_map": ("TEXT = '{r.part.gain}'", "TEXT.format_map({'r': root})"),
    "bound format": ("show = '{0.part.gain}'.format", "next(map(show, [root]))"),
    "Formatter": ("TEXT = '{0.part.gain}'", "string.Formatter().format(TEXT, root)"),
    "eval": ("TEXT = 'root.part.gain'", "eval(TEXT)"),
    "globals": ("", "globals()[spelled('fael')].gain"),
    "a function's globals": ("", "spelled.__globals__[spelled('fael')].gain"),
    "a frame's globals": ("", "inspect.currentframe().f_globals[spelled('fael')].gain"),
    "getmembers": ("", "dict(inspect.getmembers(root))[NAME].gain"),
    "getattr_static": ("", "inspect.getattr_static(root, NAME).gain"),
    "copy": ("", "vars(copy.copy(root))[NAME].gain"),
    "deepcopy": ("", "vars(copy.deepcopy(root))[NAME].gain"),
    "pickle": ("", "vars(pickle.loads(pickle.dumps(root)))[NAME].gain"),
    "json": ("", "json.loads(json.dumps(root, default=vars))[NAME]['gain']"),
    "asdict": ("D = dataclasses.make_dataclass('D', [NAME]); d = D(leaf)", "dataclasses.asdict(d)[NAME].gain"),
    "class attribute": ("class C: part = leaf", "getattr(C(), spelled('trap')).gain"),
    "first constant": ("def fetch(): return getattr(roots[1], 'part')", "fetch().gain"),
    "closure of a function that never runs": (
        "idle = (lambda kept: lambda: kept)(leaf)",
        "idle.__closure__[0].cell_contents.gain",
    ),
    "signature": ("def idle(kept=leaf): pass", "inspect.signature(idle).parameters['kept'].default.gain"),
    "cached": ("@functools.cache\ndef fetch(): return kept.pop()\nkept = [leaf]", "fetch().gain"),
    "cached and bounded": ("@functools.lru_cache(4)\ndef fetch(n): return kept.pop()\nkept = [leaf]", "fetch(1).gain"),
    "cached partial": ("kept = [leaf]\nfetch = functools.cache(functools.partial(kept.pop, 0))", "fetch().gain"),
    "weak values": ("table = weakref.WeakValueDictionary(a=leaf)", "table['a'].gain"),
    "weak method": ("Box.read = lambda self: self.gain\nref = weakref.WeakMethod(leaf.read)", "ref()()"),
}


@pytest.mark.parametrize("name", REFLECTION)
def test_reflection(graphed, rand, install, name):
    setup, read = REFLECTION[name]
    module = install(program(TREE + setup, read, "leaf.gain = 2.0"))
    follows(graphed(module.step), module.step, module.change, rand)


def test_a_known_name_opens_nothing_else(graphed, rand, install):
    setup = TREE + "root.stream = (each for each in [])"
    module = install(program(setup, "getattr(roots[1], NAME).gain", "leaf.gain = 2.0"))
    follows(graphed(module.step), module.step, module.change, rand)


def test_a_known_subject_opens_nothing_else(graphed, rand, install):
    setup = TREE + "net = torch.nn.Module(); net.inner = torch.nn.Module(); net.inner.part = leaf\n"
    setup += "net.stream = iter([])"
    module = install(program(setup, "getattr(net.inner, spelled('trap')).gain", "leaf.gain = 2.0"))
    follows(graphed(module.step), module.step, module.change, rand)
