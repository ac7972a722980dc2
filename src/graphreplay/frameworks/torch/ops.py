"""What is known about each PyTorch op."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from graphreplay.backend import call_observed
from graphreplay.frameworks.torch import private

# Their schemas do not say that they update these arguments while training.
_STATISTICS = ("running_mean", "running_var", "dropout_state")
# These read device values on the host inside C++, where no mode sees it.
_HIDDEN_HOST_READS = {
    *("_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig", "linalg_eigvals", "linalg_lstsq"),
    *("normal.Tensor_Tensor", "normal.float_Tensor", "_nested_tensor_from_mask_left_aligned", "linalg_matrix_exp"),
    *("_nested_tensor_from_mask", "cholesky", "cholesky_inverse", "linalg_pinv"),
    *(
        f"{name}.{ends}"
        for name in ("linspace", "logspace")
        for ends in ("Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")
    ),
}
# Families of ops known to touch only their arguments, their results, the allocator and cuBLAS's workspace.
_NEVER_TRAP = re.compile(
    r"(b|add|badd|baddb|addb)?mm|(add)?mv|dot|_addmm_activation|(cudnn_)?convolution(_relu|_add_relu)?|_convolution"
    r"|.*(batch|layer|group|rms)_norm.*|_(safe_|log_)?softmax|_scaled_dot_product_.*attention.*|.*(max|avg)_pool.d.*"
    r"|upsample_.*|.*_pad(.d|_nd)|cat|stack|clone|copy|_to_copy|roll|flip|repeat|tri[lu]|fill|masked_fill|zero|where"
    r"|(new_)?(zeros|ones|full|empty)(_like|_strided)?|arange|linspace|eye|scalar_tensor|cum(sum|prod)|sort|topk|arg(max|min)"
    r"|a?(max|min)|sum|mean|prod|any|all|var|std|var_mean|linalg_vector_norm|logsumexp|glu|gelu|hardswish|hardsigmoid"
    r"|hardtanh|leaky_relu|softplus|mish|elu|_prelu_kernel|native_dropout|rand(n|int)?(_like)?|uniform|normal"
    r"|exponential|im2col|pixel_shuffle|channel_shuffle|floor_divide|_foreach_.*|_fused_(adamw?|sgd)"
    r"|(mse|smooth_l1|huber)_loss|log_sigmoid(_forward)?|_(log_)?softmax_backward_data|_amp_.*|threshold"
    r"|(select|slice|diagonal|unfold)_backward"
)
# These stop the device with an assertion if an index is out of range.
_MAY_TRAP = re.compile(
    r"embedding(_dense)?|gather|scatter(_add|_reduce)?|index(_select|_copy|_add|_fill|_put)?|_index_put_impl|take|nll_loss.*"
)
_DENSE_MATH = re.compile(
    r"(add)?mm|_unsafe_view|sum|mean|(ones|empty)_like|empty|_foreach_.*|_fused_(adamw?|sgd)_"
    r"|_to_copy|clone|_local_scalar_dense"
)
_OVERWRITES = re.compile(r"copy_|fill_|zero_|uniform_|normal_|_foreach_.*|_fused_(adamw?|sgd)_")
_COLLECTIVES = re.compile(r"_?(allreduce|broadcast|allgather|reduce|gather|scatter|alltoall)_.*")
_INDEX_WRITES = ("index_put", "index_put_", "_index_put_impl_")
UPLOADERS = {"_to_copy", "copy_", "index", *_INDEX_WRITES}  # these copy their CPU arguments to the device


@dataclass(frozen=True)
class OpInfo:
    name: str
    argument_names: tuple[str, ...]
    written: tuple[str, ...]
    writes_every_element: bool  # of the tensors that it writes
    is_view: bool
    changes_metadata: bool
    is_composite: bool
    is_foreign: bool
    is_collective: bool  # of those that can be waited for at once, and write only their first argument
    is_simple: bool  # it calls no library that keeps a workspace
    is_understood: bool
    is_dense_math: bool  # no setting for convolutions, recurrent layers or attention leads to it, or changes it
    can_trap: bool
    is_seeded: bool
    reads_on_host: bool
    may_size_by_values: bool

    @property
    def is_recorded(self) -> bool:
        """Views differ between a capture and a plain call, and do no work."""
        return self.name == "lift_fresh" or not (self.is_view or self.changes_metadata)

    def argument(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], default: Any = None) -> Any:
        if name in self.argument_names[: len(args)]:
            return args[self.argument_names.index(name)]
        return kwargs.get(name, default)

    def writes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        if not self.written:
            return []
        training = self.draws(args, kwargs) if self.is_seeded else self.argument("training", args, kwargs, True)
        names = [name for name in self.written if training or name not in _STATISTICS]
        return tensors_in([self.argument(name, args, kwargs) for name in names])

    @property
    def writes_statistics(self) -> bool:
        return any(each in self.written for each in _STATISTICS)

    def draws(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Attention and recurrent ops are marked as random even with no dropout."""
        if not self.is_seeded:
            return False
        rate = next((name for name in ("dropout_p", "dropout") if name in self.argument_names), None)
        return rate is None or bool(self.argument(rate, args, kwargs, 0) and self.argument("train", args, kwargs, True))

    def sizes_by_values(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self.name == "index" or self.name in _INDEX_WRITES:
            indices = tensors_in(args[1])
            if not any(index.dtype in (torch.bool, torch.uint8) for index in indices):
                return False
            return self.name == "index" or not self.is_masked_fill(args, kwargs)
        if self.name == "histc":  # It takes equal limits for those of the data.
            return bool(self.argument("min", args, kwargs, 0) == self.argument("max", args, kwargs, 0))
        return self.may_size_by_values and self.argument("output_size", args, kwargs) is None

    def is_masked_fill(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """`x[mask] = number` needs no count of the mask."""
        if self.name not in _INDEX_WRITES or self.argument("accumulate", args, kwargs):
            return False
        dtypes = [each.dtype for each in tensors_in(args[1])]
        return dtypes in ([torch.bool], [torch.uint8]) and args[2].numel() == 1 and args[2].is_cpu


@functools.cache
def op_of(overload: Any, device_type: str) -> OpInfo:
    schema, tags, Tag = private.schema_of(overload), overload.tags, torch.Tag
    name = schema.name.partition("::")[2]
    names = tuple(argument.name for argument in schema.arguments)
    written = [argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write]
    if ("batch_norm" in name and "backward" not in name and "no_" not in name) or name == private.CUDNN_RNN:
        written += [each for each in _STATISTICS if each in names and each not in written]
    own_kernels = (device_type.upper(), "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    hidden_read = not _HIDDEN_HOST_READS.isdisjoint((name, f"{name}.{schema.overload_name}"))
    families = {name.removesuffix("_"), name.removesuffix("_backward")} if overload.namespace == "aten" else set()
    safe = bool(families) and (Tag.pointwise in tags or any(map(_NEVER_TRAP.fullmatch, families)))
    is_collective = overload.namespace == "c10d" and bool(_COLLECTIVES.fullmatch(name))
    if is_collective:
        written = [names[0]]
    simple = Tag.pointwise in tags or overload.is_view
    return OpInfo(
        name=name,
        argument_names=names,
        written=tuple(written),
        writes_every_element=overload.namespace == "aten"
        and ((Tag.pointwise in tags and "masked" not in name) or bool(_OVERWRITES.fullmatch(name))),
        is_view=overload.is_view or name == "_unsafe_view",
        changes_metadata=Tag.inplace_view in tags or name in ("resize_", "resize_as_", "set_"),
        is_composite=private.has_kernel(overload, "CompositeImplicitAutograd")
        and not any(private.has_kernel(overload, key) for key in own_kernels),
        is_foreign=overload.namespace not in ("aten", "prim", "prims", "profiler") and not is_collective,
        is_collective=is_collective,
        is_simple=simple,
        is_dense_math=simple or (overload.namespace == "aten" and bool(_DENSE_MATH.fullmatch(name))),
        is_understood=safe or any(map(_MAY_TRAP.fullmatch, families)),
        can_trap=not safe,
        is_seeded=Tag.nondeterministic_seeded in tags,
        reads_on_host=Tag.data_dependent_output in tags or hidden_read,
        may_size_by_values=Tag.dynamic_output_shape in tags,
    )


class Step(NamedTuple):
    """One op about to run."""

    overload: Any
    op: OpInfo
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[torch.Tensor]
    written: list[torch.Tensor]

    @property
    def draws(self) -> bool:
        return self.op.draws(self.args, self.kwargs)

    @property
    def has_no_values(self) -> bool:
        """Forward-mode AD makes zeros that have no memory, and works out their shapes on the meta device."""
        if (device := self.kwargs.get("device")) is not None and not self.written:
            return self.op.name == private.ZERO_TENSOR or device.type == "meta"
        return self.op.name == private.ZERO_TENSOR or (bool(self.tensors) and all(x.is_meta for x in self.tensors))

    def gives_a_value(self, device_type: str) -> bool:
        """Whether it is a read on the host at which a graph can break."""
        is_read = self.op.name in ("_local_scalar_dense", "equal", "allclose")
        return is_read and all(each.device.type == device_type for each in self.tensors)

    @property
    def downloads(self) -> bool:
        """Whether it makes a CPU tensor from one on a GPU."""
        is_to_cpu = self.op.name == "_to_copy" and str(self.kwargs.get("device")) == "cpu"
        return is_to_cpu and any(each.is_cuda for each in self.tensors)

    def run(self) -> Any:
        if self.op.is_foreign:
            return call_observed(self.overload, *self.args, **self.kwargs)
        return self.overload(*self.args, **self.kwargs)


def step_of(overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any], device_type: str) -> Step:
    op = op_of(overload, device_type)
    return Step(overload, op, args, kwargs, tensors_in((*args, *kwargs.values())), op.writes(args, kwargs))


def frozen(value: Any) -> Any:
    """Like a kernel's argument: the same memory, whatever later happens to the tensor that named it."""
    if isinstance(value, torch.Tensor):
        return value.detach()
    return [frozen(each) for each in value] if isinstance(value, list | tuple) else value


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found.extend(tensors_in(value))
    return found
