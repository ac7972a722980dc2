"""Why a call falls back to eager: the cause, the place in the user's code, and the fix."""

import dataclasses
import enum
import functools
import os
import re
import sys
from dataclasses import dataclass
from types import FrameType, ModuleType
from typing import Any

FIXES = {
    "off": 'Choose backend="cuda" or "rehearsal", or unset GRAPHREPLAY_BACKEND.',
    "unsupported": 'See `python -m graphreplay doctor`, or use backend="rehearsal" to try PyTorch code without a GPU.',
    "version": "Use a release of PyTorch that graphreplay's README lists, or update graphreplay.",
    "no_gpu_work": "Move the tensors and the model to the GPU, or remove the decorator.",
    "gradients": "Detach that value, or work on it outside the graphed function.",
    "collective": "Communicate outside the graphed function.",
    "host_read": (
        "Return the value and use it after the call, or use it in a graphreplay.eager function. To branch or index on "
        "it, keep it on the device, with torch.where, graphreplay.cond or while_loop, or a 1-element index tensor."
    ),
    "eager_call": "Pass it tensors and plain values, and have it return None or tensors of fixed shapes.",
    "conditional": "Have the bodies only compute and return tensors, from their operands and older values.",
    "mismatch": "Give the results the same structure, shapes and dtypes on every path.",
    "dynamic_shape": "Keep the shape fixed and mask the values, for instance with torch.where.",
    "cpu_tensor": "Keep that tensor on the GPU, or do that work on it outside the graphed function.",
    "several_devices": "Graph the work of each device in a function of its own.",
    "other_stream": "Launch on graphreplay.current_stream(), or on a stream that waits for it and is waited for.",
    "foreign_code": "Call that code outside the graphed function.",
    "unsupported_tensor": "Use dense tensors inside the graphed function.",
    "tensor_metadata": (
        "Leave that tensor's shape, storage and flags to the caller: use a view, a new tensor, or copy_() instead, "
        "and detach what you write to it."
    ),
    "unreachable_tensor": "Pass that tensor as an argument, or keep it in an attribute, a closure or a global.",
    "generator_state": "Seed and create generators outside the graphed function.",
    "host_random": "Draw the number outside and pass it in an array, or draw it with torch on the device.",
    "clock": "Read the clock outside the graphed function.",
    "io": "Move the input or output out of the graphed function, or into a graphreplay.eager one.",
    "lock": "Hold the lock outside the graphed function.",
    "iterator": "Advance the iterator outside the graphed function and pass its value in.",
    "host_array": "Keep that data in a device tensor, or read and write the array outside the graphed function.",
    "opaque_state": "Pass its values as arguments, or give key= a function that returns whatever may change in it.",
    "ambient": "Change or leave that setting outside the graphed function.",
    "result": "Return and store tensors, plain values, containers and plain Python objects.",
    "changing_state": (
        "Move the code that uses it out of the graphed function, or keep the value in a device tensor of fixed shape "
        "and update that in place."
    ),
    "changing_signature": "Keep that argument to a few values or objects, or pass what changes in it as a tensor.",
    "padding": "Mask the padding out inside the function, choose a neutral fill, or do not pad that dimension.",
    "beyond_buckets": "Add a larger bucket if such calls are common.",
    "too_many_graphs": "Raise max_graphs, or pad shapes to fewer sizes.",
    "generation": "Call generate() with its default options, on a model that you have not compiled.",
    "limit": "Give the function only the objects that it needs.",
    "profiler": "Let the function capture before the profiler starts.",
    "out_of_memory": "Free device memory, or release() other graphed functions.",
    "slower": 'Graph more work per call, pass fewer or smaller tensors, or use outputs="borrowed".',
    "raises": "Nothing needs fixing if that is meant: calls that return are graphed as usual.",
    "not_called": (
        "Call what graphed() returned. If a method such as predict() calls the original or a module inside it, graph "
        "that method, or put the graphed module in that one's place."
    ),
    "capture_failed": "Move that operation out of the graphed function.",
}

REAL_CALLS = "Let it warm up on real calls of sizes that need no padding."  # for what a dry run cannot do
WHOLE_STEP = "Graph the whole step, with its backward pass."
_CAPTURABLE = "Call graphreplay.capturable(optimizer) once, before the first step."
_COVERED_OPTIMIZERS = "optimizer|sgd|rmsprop|adam|nadam|radam|adamax|adagrad|adadelta|asgd|rprop|_adafactor|_muon"
_LBFGS = "Take LBFGS's step outside the graphed function, and graph its closure."
_DENSE = "Use dense gradients, and an optimizer that graphreplay.capturable takes."
_SCHEDULER = "Step the scheduler outside the graphed function."
_NOT_NESTED = "Make the TransformerEncoder with enable_nested_tensor=False."
_NO_CACHE = "Call the model with use_cache=False, or pad to a few sizes yourself, as pad_to_multiple_of does."
_OWN_STEP = "If its class overrides step(), call the scaler's step() and update() outside the graphed function."
_WITHOUT_BUCKETS = "Most changing numbers, appends, reads and host data do replay if you leave out buckets."
_READ, _STATE, _STEP_FAULTS = {"host_read"}, {"changing_state"}, {"host_read", "cpu_tensor", "capture_failed"}
# For a reason of these kinds. The first whose pattern is found in its "file: message" replaces its fix, and the first
# whose pattern is found in the name of the function's option is added to that.
_CURES = [
    (_READ, "it waits for the device with", "Wait for the device after the call."),
    (_READ, "a list of tensors", "Join those tensors with torch.stack."),
    (_READ, "torch/distributions/", "Make the distribution with validate_args=False. For a Normal, use rsample() too."),
    ({"host_read", "unsupported_tensor"}, "nn/modules/transformer.py: .*nested", _NOT_NESTED),
    (_READ, "nn/modules/transformer", "Say whether the mask is causal, with is_causal or tgt_is_causal."),
    (_READ, "torch/optim/lr_scheduler", _SCHEDULER),
    (_STEP_FAULTS, f"torch/optim/({_COVERED_OPTIMIZERS}).py", _CAPTURABLE),
    (_STEP_FAULTS, "torch/optim/lbfgs.py", _LBFGS),
    ({*_STEP_FAULTS, "unsupported_tensor", "dynamic_shape"}, "torch/optim/(sparse_adam|_functional).py", _DENSE),
    (_STEP_FAULTS, "torch/optim/", "Take that step outside the graphed function."),
    (_READ, "cupy/", "Keep the value on the device, for instance with cupy.where, or read it after the call."),
    (_READ, "torch/amp/grad_scaler", f"{_CAPTURABLE} {_OWN_STEP}"),
    (_STATE, r"\._original(_items)?\b", "Take the group from optimizer.param_groups after calling capturable()."),
    (_STATE, r"\['(lr|momentum)'\]", _CAPTURABLE),
    (_STATE, r"\['betas'\]", f"{_CAPTURABLE} Keep the second beta fixed."),
    (_STATE, r"\.state\[.*\['(old_dirs|old_stps|ro|al|func_evals|n_iter|prev_loss)'\]", _LBFGS),
    (_STATE, r"\.state\[.*\['step'\] went|\.grad was replaced", _DENSE),
    (
        _STATE,
        r"\.layers\[\d+\]\.(keys|values) shape",
        "Pass it a StaticCache, or call generate() on the graphed model.",
    ),
    ({"padding"}, r"the result.*\.layers\[\d+\]\.(keys|values): .*shape", _NO_CACHE),
    (_STATE, r"\.(last_epoch|_step_count)\b", _SCHEDULER),
    ({*_READ, *_STATE, "changing_signature", "cpu_tensor"}, "^buckets$", _WITHOUT_BUCKETS),
]
# Frames that only pass an op on.
_PLUMBING = [os.path.join("torch", name) for name in ("_dynamo", "_ops.py", "_compile.py")]
_INSTALLED = "-packages" + os.sep
GENERATED = "<string>"  # such as a dataclass's __init__


@dataclass(frozen=True)
class Reason:
    """One cause of eager calls. `kind` is a stable name; `file` and `line` point into the user's code."""

    kind: str
    message: str
    file: str
    line: int
    fix: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}. {self.fix}"


class Refusal(BaseException):
    """Stops a capture. Not an Exception, so that the body's own handlers let it through."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(str(reason))
        self.reason = reason


class Origin(enum.Enum):
    """Whose code it is. All that is not known by name counts as the user's, wherever it is installed."""

    USER = enum.auto()
    LIBRARY = enum.auto()
    STANDARD = enum.auto()
    OURS = enum.auto()


class LibraryState:
    """Marks a class of ours that extends a library's. Guards look inside it, as they do inside the library's own."""

    __slots__ = ()


_PACKAGE = os.path.dirname(__file__) + os.sep
_DEMO = _PACKAGE + "demo.py"
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
# Their state is guarded too. But their warnings, locks and extension objects are known to be bookkeeping.
_LIBRARIES = (
    *("torch", "torchvision", "torchaudio", "functorch", "torchgen", "triton", "numpy", "scipy", "einops"),
    *("cupy", "cupyx", "cupy_backends", "numba", "numba.cuda", "numba_cuda", "pycuda", "warp", "jax", "jaxlib"),
    *("cuda.bindings", "cuda.core", "cuda.pathfinder"),
    "sentence_transformers",
    *("transformers", "diffusers", "peft", "accelerate", "timm", "huggingface_hub"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"),
    # What those call while they compile and load kernels.
    *("llvmlite", "sympy", "mpmath", "networkx", "optree", "ml_dtypes", "jinja2", "filelock", "cffi", "pycparser"),
    *("packaging", "setuptools", "importlib_metadata", "typing_extensions", "pynvml", "pynvjitlink", "colorama"),
)

_PLAIN_MODULES = ("typing_extensions", "pynvml")  # a script that is only named like another library is the user's


@functools.lru_cache(maxsize=4096)
def origin_of_file(file: str) -> Origin:
    if file.endswith((".pyx", ".pxi")):
        return Origin.LIBRARY  # Cython's tracebacks name no folder
    if file.startswith(_PACKAGE):
        return Origin.USER if file == _DEMO else Origin.OURS
    if any(file.startswith(_sources_of(name)) for name in _LIBRARIES if name in sys.modules):
        return Origin.LIBRARY
    top = file.removeprefix(_STANDARD_LIBRARY).partition(os.sep)[0].removesuffix(".py")
    if file.startswith(_STANDARD_LIBRARY) and (top in sys.stdlib_module_names or top == "lib-dynload"):
        return Origin.STANDARD
    return Origin.STANDARD if file.startswith("<frozen") else Origin.USER


def origin_of_frame(frame: FrameType) -> Origin:
    return origin_of_file(frame.f_code.co_filename)


def is_on_users_behalf(frame: FrameType | None) -> bool:
    """Whether this is the user's code, or the standard library's as called by the user's."""
    while frame is not None and origin_of_frame(frame) is Origin.STANDARD:
        frame = frame.f_back
    return frame is not None and origin_of_frame(frame) is Origin.USER


def _variables_of(name: str) -> dict[str, Any]:
    """Asking a lazy module for an attribute would import it."""
    module = sys.modules.get(name)
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _sources_of(library: str) -> tuple[str, ...]:
    """The folders of an imported package, or the file of a plain module."""
    variables = _variables_of(library)
    folders = tuple(os.path.join(folder, "") for folder in variables.get("__path__") or ())
    return folders or ((str(variables.get("__file__")),) if library in _PLAIN_MODULES else ())


def origin_of_module(name: object) -> Origin:
    if not isinstance(name, str):
        return Origin.USER
    file = _variables_of(name).get("__file__")
    if isinstance(file, str):
        return origin_of_file(file)
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names:
        return Origin.STANDARD
    return origin_of_module(package) if package != name else Origin.USER


def origin_of_class(cls: type) -> Origin:
    return Origin.LIBRARY if issubclass(cls, LibraryState) else origin_of_module(cls.__module__)


def within(module: str, packages: tuple[str, ...]) -> bool:
    return module.startswith(packages) and any(module == each or module.startswith(each + ".") for each in packages)


def is_plumbing(file: str) -> bool:
    return any(part in file for part in _PLUMBING)


def cure_for(kind: str, clues: str) -> str | None:
    return next((fix for kinds, pattern, fix in _CURES if kind in kinds and re.search(pattern, clues)), None)


def reason_at(kind: str, message: str, file: str, line: int, inside: str = "") -> Reason:
    """`inside` is the file in which it arose, if that is known."""
    clues = f"{inside.replace(os.sep, '/')}: {message}"
    return Reason(kind, message, file, line, cure_for(kind, clues) or FIXES[kind])


def _users_line(places: list[tuple[str, int]]) -> tuple[str, int] | None:
    """The innermost line of the user's in the graphed call, or else around it.

    Where the call runs both installed and other code, the line that is easier to edit is the more useful one.
    """
    origins = [origin_of_file(file) for file, _ in places]
    entry = max((index for index, origin in enumerate(origins) if origin is Origin.OURS), default=len(places))

    def rank(index: int) -> tuple[bool, bool, bool]:
        file = places[index][0]
        return file == GENERATED, index > entry, index < entry and _INSTALLED in file

    users = [index for index, origin in enumerate(origins) if origin is Origin.USER]
    return places[min(users, key=rank)] if users else None


def reason_among(kind: str, message: str, places: list[tuple[str, int]]) -> Reason:
    """Blame the first of these places, innermost first, that is in the user's own code."""
    outside = [place for place in places if origin_of_file(place[0]) in (Origin.USER, Origin.LIBRARY)]
    outside = [place for place in outside if not is_plumbing(place[0])] or outside
    blamed = _users_line(places)
    if blamed is None:
        blamed = outside[0] if outside else ("<unknown>", 0)
    elif blamed is not outside[0] and "(inside " not in message:
        message += f" (inside {outside[0][0].rpartition(_INSTALLED)[2]}:{outside[0][1]})"
    return reason_at(kind, message, *blamed, outside[0][0] if outside else "")


def stack_places(frame: FrameType | None) -> list[tuple[str, int]]:
    places = []
    while frame is not None:
        places.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return places


def reason_here(kind: str, message: str, fix: str | None = None) -> Reason:
    reason = reason_among(kind, message, stack_places(sys._getframe(1)))
    return dataclasses.replace(reason, fix=fix) if fix else reason


def reason_at_caller(kind: str, message: str, fix: str | None = None) -> Reason:
    """For a cause that has nothing to do with the library code that is running."""
    return dataclasses.replace(reason_here(kind, message, fix), message=message)


def refuse(kind: str, message: str, fix: str | None = None) -> Refusal:
    return Refusal(reason_here(kind, message, fix))


class Refusals:
    """With `stop`, each one also raises Refusal. Without it the call goes on, and meets all its obstacles."""

    def __init__(self, stop: bool) -> None:
        self.stop = stop
        self.first: Reason | None = None
        self.met: list[Reason] = []  # the observer's too
        self.foreseen: list[Reason] = []  # what only a capture refuses, if the code does the same there
        self._stacks: set[int] = set()

    def add(self, reason: Reason | None) -> None:
        self.first = self.first or reason
        if self.stop and reason is not None and self.first is not None:
            raise Refusal(self.first)
        if reason is not None and reason not in self.met:
            self.met.append(reason)

    def __call__(self, kind: str, message: str) -> None:
        self.add(self.new_reason(kind, message, sys._getframe(1)) or self.first or reason_here(kind, message))

    def foresee(self, kind: str, message: str) -> None:
        if (reason := self.new_reason(kind, message, sys._getframe(1), is_foreseen=True)) is not None:
            self.foreseen.append(reason)

    def new_reason(self, kind: str, message: str, frame: FrameType, is_foreseen: bool = False) -> Reason | None:
        """None if the call has been here before, as in a loop."""
        places = stack_places(frame)
        if (stack := hash((is_foreseen, *places))) in self._stacks:
            return None
        self._stacks.add(stack)
        return reason_among(kind, message, places)
