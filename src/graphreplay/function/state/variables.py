"""Following the global variables and the modules that code names."""

import builtins
import functools
import importlib.util
import os
import sys
from collections.abc import Iterable, Set
from types import ModuleType
from typing import Any

from graphreplay.function.state.code import CodeFacts
from graphreplay.function.state.found import FoundState
from graphreplay.function.state.places import Names
from graphreplay.function.state.process import add_reading
from graphreplay.function.state.watches import Variables
from graphreplay.function.values.constants import MISSING
from graphreplay.function.values.containers import own_dict
from graphreplay.reasons import Origin, origin_of_file, origin_of_module, within

# The variables of these modules of the standard library are constants, caches, or seen in other ways.
_STANDARD_BOOKKEEPING = (
    *("abc", "ast", "collections", "_collections_abc", "contextlib", "copy", "copyreg", "dataclasses", "dis", "enum"),
    *("fnmatch", "functools", "importlib", "inspect", "annotationlib", "os", "pathlib", "posixpath", "re", "threading"),
    *("tokenize", "traceback", "types", "typing", "weakref", "_weakrefset", "concurrent", "ctypes"),
)
_IMPORT_SYSTEM = {"__builtins__", "__spec__", "__loader__", "__path__", "__name__", "__package__", "__file__"}


class Globals:
    def __init__(self, walk: FoundState) -> None:
        self._walk = walk
        self._watches: dict[int, Variables] = {}
        # Modules that code can get hold of as values, so that any name may be asked of them.
        self._modules: list[tuple[ModuleType, bool]] = []
        self._users_names: set[str] = set()
        # Once code looks up a module under an unknown name: all of the user's, by that name.
        self.candidates: dict[str, ModuleType] = {}

    def add_code(self, facts: CodeFacts, variables: dict[str, Any], inside: bool) -> None:
        names = facts.globals
        if not inside and not names.isdisjoint({"globals", "eval", "exec"}):
            names = names | self._all_names(variables)
        modules = [each for name in names if is_module(each := self._add_variable(variables, name, "", inside))]
        if not inside:
            for name in names - variables.keys():
                self._add_variable(vars(builtins), name, "", True)
        for name in facts.imports:
            candidates = _meanings(name, variables)
            modules.extend(sys.modules[each] for each in candidates if is_module(sys.modules.get(each)))
            for each in () if inside else candidates:
                self._add_entry(each, always=False)
        self._follow(modules, facts.names, inside)
        if not (inside or facts.names <= self._users_names):
            self._add_candidates(facts.names - self._users_names)
            self._users_names |= facts.names
            self._follow([each for each, is_inside in self._modules if not is_inside], self._users_names, False)

    def add_standard_code(self, facts: CodeFacts, variables: dict[str, Any]) -> None:
        """Only the standard library's settings are guarded, such as `tempfile.tempdir`, and not its functions."""
        module = str(variables.get("__name__"))
        for name in () if within(module, _STANDARD_BOOKKEEPING) else facts.globals & variables.keys():
            if not (callable(variables[name]) or is_module(variables[name])):
                self._add_variable(variables, name, module, True)

    def add_namespace(self, variables: dict[str, Any]) -> None:
        """Code can read any of these variables."""
        found = [self._add_variable(variables, name, "", False) for name in self._all_names(variables)]
        self._follow([each for each in found if is_module(each)], self._users_names, False)

    def _all_names(self, variables: dict[str, Any]) -> set[str]:
        """Also guards how many variables there are, so that a new one is noticed."""
        path = f"the number of variables in {variables.get('__name__', 'a namespace')}"
        add_reading(self._walk, (len, id(variables)), path, functools.partial(_count, variables))
        return {name for name in list(variables) if type(name) is str and not name.startswith("__")}

    def add_imported(self, name: object) -> None:
        """The user's code looks up this module. Anything but a string stands for an unknown name."""
        if type(name) is str:
            for each in {name, name.partition(".")[0]}:
                if (module := self._add_entry(each, always=True)) is not None:
                    self._walk.push(module, "", False)
        elif not self.candidates:
            modules = [(key, each) for key, each in list(sys.modules.items()) if is_module(each)]
            self.candidates = {key: each for key, each in modules if _origin(each) is Origin.USER}
            self._add_candidates(self._walk.reach.names)

    def _add_candidates(self, names: Set[str]) -> None:
        """Nearly all of these only happen to have such a name, so their extension objects are no obstacle."""
        for key, module in self.candidates.items():
            variables = _variables(module)
            for name in [name for name in names if name in variables and not name.startswith("__")]:
                self._add_variable(variables, name, key, True, follow_modules=False)
                self._add_entry(key, always=False)

    def _add_entry(self, name: str, always: bool) -> Any:
        """An entry of sys.modules. A library's is taken to stay."""
        module = sys.modules.get(name)
        if module is None:
            self._walk.expect(sys.modules, name, "sys.modules")
        elif not is_module(module) or always or _origin(module) is Origin.USER:
            self._add_variable(sys.modules, name, "sys.modules", False, follow_modules=False)
        return module

    def _follow(self, modules: list[ModuleType], names: Set[str], inside: bool) -> None:
        """Follow these names into the modules and their submodules. The names of all code would match too many."""
        done: set[int] = set()
        while modules:
            module = modules.pop()
            if id(module) not in done:
                done.add(id(module))
                modules.extend(self._add_attributes(module, names, inside))

    def add_module(self, module: ModuleType, inside: bool) -> None:
        self._modules.append((module, inside))
        self._add_attributes(module, self._walk.reach.names, inside)
        if not inside:
            self._follow([module], self._users_names, False)
        if _origin(module) is Origin.USER:
            self._walk.push(type(module), "", inside)
            # The empty name is covered only by reflection on the module.
            self._walk.reach.when_covered(id(module), "", None, lambda: self.add_from_module(module, None))

    def add_from_module(self, module: ModuleType, name: str | None) -> None:
        """The user's code asks a module for a computed name. None stands for an unknown one."""
        variables = _variables(module)
        if name is not None:
            self._follow(self._add_attributes(module, {name}, False), self._users_names, False)
        elif _origin(module) is Origin.USER:
            self._add_attributes(module, self._all_names(variables), False)

    def add_names(self, names: set[str]) -> None:
        for module, inside in self._modules:
            self._add_attributes(module, names, inside)

    def add_environment_variable(self, name: str) -> None:
        environment: Any = os.environ
        self._add_variable(environment._data, environment.encodekey(name), "os.environ", True)

    def _add_attributes(self, module: ModuleType, names: Set[str], inside: bool) -> list[ModuleType]:
        """Returns the modules that these names lead to."""
        variables, origin = _variables(module), _origin(module)
        path = str(variables.get("__name__"))
        self._walk.launches_kernels |= not inside and path.startswith("cuda.")
        self._walk.modules[f"{path}.*"] = None
        if origin is Origin.OURS or within(path, self._walk.arrays.framework_modules):
            return []
        wanted: Iterable[str]
        if origin is Origin.USER:
            if id(module) not in self._walk.reached:
                self._walk.push(module, "", False)
            # It may yet gain a variable that the code asks for.
            wanted = [each for each in (*names, "__getattr__") if not each.startswith("__") or each in variables]
            wanted = [each for each in wanted if each not in _IMPORT_SYSTEM]
        else:
            # A library's lazy module keeps long private lists of what it could import.
            private = "__" if type(module) is ModuleType else "_"
            wanted = [each for each in variables.keys() & names if not each.startswith(private)]
        found = [self._add_variable(variables, name, path, origin is not Origin.USER) for name in wanted]
        return [each for each in found if is_module(each)]

    def _add_variable(
        self, variables: dict[str, Any], name: str, path: str, inside: bool, follow_modules: bool = True
    ) -> Any:
        watch = self._watches.get(id(variables))
        if watch is None:
            watch = self._watches[id(variables)] = Variables(path, Names(variables))
            self._walk.watches.append(watch)
        if name in watch.place.names:
            return watch.expected.get(name)
        value = watch.add(name)
        if (watch.identity, name) in self._walk.carried:
            watch.loose.add(name)
        elif not is_module(value):
            if value is not MISSING:
                self._walk.push(value, (path, "{}.{}", name), inside)
        elif follow_modules and not inside and _origin(value) is Origin.USER:
            self._walk.push(value, "", False)
        return value


def is_module(value: object) -> bool:
    return issubclass(type(value), ModuleType)


def _variables(module: ModuleType) -> dict[str, Any]:
    """Asking a lazy module for them would import it."""
    variables = own_dict(module)
    return {} if variables is None else variables


def _origin(module: ModuleType) -> Origin:
    variables = _variables(module)
    name, file = variables.get("__name__"), variables.get("__file__")
    if type(name) is str and sys.modules.get(name) is not module:
        # One that was made by hand, or loaded from a path, may have any name.
        if type(file) is str:
            return origin_of_file(file)
        if type(module) is ModuleType and "." not in name:
            return Origin.USER
    return origin_of_module(name)


def _count(variables: dict[str, Any]) -> int:
    """Python adds these two by itself."""
    return len(variables) - ("__warningregistry__" in variables) - ("__builtins__" in variables)


def _meanings(name: str, importer: dict[str, Any]) -> set[str]:
    """The modules that an import of `name` may bind, whether it is absolute or relative."""
    candidates = {name, name.partition(".")[0]}
    for dots in (".", "..", "..."):
        try:
            candidates.add(importlib.util.resolve_name(dots + name, importer.get("__package__")))
        except ImportError:
            break
    return candidates
