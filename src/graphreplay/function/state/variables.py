"""Following the global variables and the modules that code names."""

import builtins
import importlib.util
import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from graphreplay.function.shapes import MISSING
from graphreplay.function.state.code import CodeFacts
from graphreplay.function.state.places import Names
from graphreplay.function.state.watches import Variables
from graphreplay.reasons import Origin, origin_of_module, within

if TYPE_CHECKING:
    from graphreplay.function.state.walk import Walk


class Globals:
    def __init__(self, walk: "Walk") -> None:
        self._walk = walk
        self._watches: dict[int, Variables] = {}
        # Modules that code can get hold of as values, so that any name may be asked of them.
        self._modules: list[tuple[ModuleType, bool]] = []
        self._users_names: set[str] = set()

    def add_code(self, facts: CodeFacts, variables: dict[str, Any], inside: bool) -> None:
        everything = not inside and not facts.globals.isdisjoint({"globals", "eval", "exec"})
        names = facts.globals | (_public_names(variables) if everything else set())
        modules = [each for name in names if is_module(each := self._add_variable(variables, name, "", inside))]
        if not inside:
            for name in names - variables.keys():
                self._add_variable(vars(builtins), name, "", True)
        for name in facts.imports:
            modules.extend(_imported(name, variables))
        if not inside and "modules" in facts.names:
            modules.extend(sys.modules[name] for name in facts.names if is_module(sys.modules.get(name)))
        self._follow(modules, facts.names, inside)
        if not (inside or facts.names <= self._users_names):
            self._users_names |= facts.names
            self._follow([each for each, is_inside in self._modules if not is_inside], self._users_names, False)

    def _follow(self, modules: list[ModuleType], names: set[str], inside: bool) -> None:
        """Into a library's submodules only by the names in code that can mention it: of all, too many would match."""
        done: set[int] = set()
        while modules:
            module = modules.pop()
            if id(module) not in done:
                done.add(id(module))
                if origin_of_module(module.__name__) is Origin.USER:
                    self._walk.push(module, "", False)
                modules.extend(self._add_attributes(module, names, inside))

    def add_module(self, module: ModuleType, inside: bool) -> None:
        self._modules.append((module, inside))
        self._add_attributes(module, self._walk.reach.names, inside)
        if not inside:
            self._follow([module], self._users_names, False)
        if origin_of_module(module.__name__) is Origin.USER:
            # The empty name is covered only by reflection on the module.
            self._walk.reach.when_covered(
                id(module), "", None, lambda: self._add_attributes(module, _public_names(vars(module)), False)
            )

    def add_names(self, names: set[str]) -> None:
        for module, inside in self._modules:
            self._add_attributes(module, names, inside)

    def add_environment_variable(self, name: str) -> None:
        environment: Any = os.environ
        self._add_variable(environment._data, environment.encodekey(name), "os.environ", True)

    def _add_attributes(self, module: ModuleType, names: set[str], inside: bool) -> list[ModuleType]:
        """Returns the modules that these names lead to."""
        variables, origin = vars(module), origin_of_module(module.__name__)
        self._walk.launches_kernels |= not inside and module.__name__.startswith("cuda.")
        self._walk.modules[f"{module.__name__}.*"] = None
        if origin is Origin.OURS or within(module.__name__, self._walk.arrays.machinery):
            return []
        # A user's module may yet gain a variable that the code asks for.
        wanted = names if origin is Origin.USER else names & variables.keys()
        # A library's lazy module keeps long private lists of what it could import.
        private = "_" if origin is not Origin.USER and type(module) is not ModuleType else "__"
        found = [
            self._add_variable(variables, name, module.__name__, origin is not Origin.USER)
            for name in list(wanted)
            if not name.startswith(private)
        ]
        return [each for each in found if is_module(each)]

    def _add_variable(self, variables: dict[str, Any], name: str, path: str, inside: bool) -> Any:
        watch = self._watches.get(id(variables))
        if watch is None:
            watch = self._watches[id(variables)] = Variables(path, Names(variables))
            self._walk.watches.append(watch)
        if name in watch.place.names:
            return watch.expected.get(name)
        value = watch.add(name)
        if (watch.identity, name) in self._walk.carried:
            watch.loose.add(name)
        elif value is not MISSING and not is_module(value):
            self._walk.push(value, (path, "{}.{}", name), inside)
        return value


def is_module(value: object) -> bool:
    return issubclass(type(value), ModuleType)


def _public_names(variables: dict[str, Any]) -> set[str]:
    return {name for name in variables if not name.startswith("__")}


def _imported(name: str, importer: dict[str, Any]) -> list[ModuleType]:
    """The modules that an import of `name` may bind, whether it is absolute or relative."""
    candidates = {name, name.partition(".")[0]}
    for dots in (".", "..", "..."):
        try:
            candidates.add(importlib.util.resolve_name(dots + name, importer.get("__package__")))
        except ImportError:
            break
    return [sys.modules[each] for each in candidates if is_module(sys.modules.get(each))]
