"""The rule for each op that can be fused. An op in place or with `out=` shares its rule."""

from functools import partial

from graphreplay.frameworks.torch.fusion import adam, movement, pointwise, reductions
from graphreplay.frameworks.torch.fusion.call import Rule
from graphreplay.frameworks.torch.fusion.pointwise import Formula, both, by, choice, fill, test

_FUNCTIONS = "exp expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh erf sqrt rsqrt"
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SIGMOID = "(1 / (1 + exp(-{self})))"
_ERF = "(1 + erf({self} * M(0.70710678118654752440)))"
_TANH = "tanh(M(0.79788456080286535588) * fma(M(0.044715), {self} * {self} * {self}, {self}))"
_RELU6 = "({self} + 3 < 0 ? 0 : 6 < {self} + 3 ? 6 : {self} + 3)"
_LERP = "fabs({weight}) < M(0.5) ? fma({weight}, {end} - {self}, {self}) : fma(-({end} - {self}), 1 - {weight}, {end})"
_SLOPE_OF_TANH = "(is_narrow<T> ? M(cast<T>(1 - M(cast<T>({output} * {output})))) : fma(-{output}, {output}, M(1)))"
_SLOPE_OF_GELU = "(M(0.5) * " + _ERF + " + {self} * (exp(M(-0.5) * {self} * {self}) * M(0.39894228040143267794)))"
_EXTREME = "{self} != {self} ? {self:T} : {other} != {other} ? {other:T} : cast<T>(%s({self}, {other}))"

RULES: dict[str, Rule] = {
    # Arithmetic
    "add": both("mad({alpha}, {other}, {self})"),
    "sub": both("mad(negated({alpha}), {other}, {self})"),
    "rsub": both("mad(negated({alpha}), {self}, {other})"),
    "mul": both("times({self}, {other})"),
    "div": pointwise.divide,
    "floor_divide": pointwise.floor_divide,
    "remainder": pointwise.remainder,
    "pow": pointwise.power,
    "neg": both("negated({self})"),
    "abs": Formula("fabs({self})", "{self} < 0 ? negated({self}) : {self}"),
    "sign": both("(0 < {self}) - ({self} < 0)"),
    "sgn": both("(0 < {self}) - ({self} < 0)"),
    "reciprocal": Formula("1 / {self}"),
    **{name: Formula(f"{name}({{self}})") for name in _FUNCTIONS.split()},
    **{name: Formula(f"{name}({{self}})", "{self}") for name in ("floor", "ceil", "trunc")},
    "round": lambda call: None if "decimals" in call else Formula("nearbyint({self})", "{self}")(call),
    "atan2": Formula("atan2(M({self:T}), M({other:T}))"),
    "maximum": both(_EXTREME % "larger"),
    "minimum": both(_EXTREME % "smaller"),
    "clamp": pointwise.clamp,
    "clamp_min": pointwise.clamp,
    "clamp_max": pointwise.clamp,
    "lerp": Formula(_LERP),
    "addcmul": Formula(
        "{value} == 1 ? fma({tensor1}, {tensor2}, {self}) : fma({value}, {tensor1} * {tensor2}, {self})"
    ),
    "addcdiv": Formula("fma({value}, {tensor1} / {tensor2}, {self})"),
    # Tests and choices
    **{name: test(f"M({{self:T}}) {sign} M({{other:T}})") for name, sign in _COMPARISONS.items()},
    "isnan": test("{self} != {self}"),
    "logical_not": test("!{self:bool}"),
    "logical_and": test("M({self:T}) && M({other:T})"),
    "logical_or": test("M({self:T}) || M({other:T})"),
    "bitwise_and": Formula(None, "{self} & {other}"),
    "bitwise_or": Formula(None, "{self} | {other}"),
    "bitwise_xor": Formula(None, "{self} ^ {other}"),
    "bitwise_not": Formula(None, "{self} ^ cast<M>(-1)"),
    "where": choice("{condition:bool} ? {self:T} : {other:T}"),
    "masked_fill": choice("{mask:bool} ? {value:T} : {self:T}"),
    # Activations
    "relu": lambda call: both("{self} != {self} ? {self:T} : cast<T>(larger({self}, {zero}))")(call, zero=0),
    "hardtanh": partial(pointwise.clamp, low="min_val", high="max_val"),
    "leaky_relu": Formula("{self} > 0 ? {self} : {self} * {negative_slope}"),
    "sigmoid": Formula(_SIGMOID),
    "silu": Formula("{self} / (1 + exp(-{self}))"),
    "gelu": by(
        "approximate",
        {"none": Formula("{self} * M(0.5) * " + _ERF), "tanh": Formula("M(0.5) * {self} * (1 + " + _TANH + ")")},
    ),
    "hardsigmoid": Formula(_RELU6 + " * M(1.0f / 6.0f)"),
    "hardswish": Formula("{self} * " + _RELU6 + " * M(1.0f / 6.0f)"),
    "elu": Formula("{self} > 0 ? {self} * {scale} : expm1({self} * {input_scale}) * ({alpha} * {scale})"),
    "softplus": Formula("{self} * {beta} > {threshold} ? {self} : log1p(exp({self} * {beta})) / {beta}"),
    "mish": Formula("{self} * tanh(log1p(exp({self})))"),
    # Their gradients
    "threshold_backward": Formula("{self} <= M({threshold:T}) ? cast<T>(0) : {grad_output:T}"),
    "hardtanh_backward": Formula("{self} <= {min_val} || {self} >= {max_val} ? M(0) : {grad_output}"),
    "leaky_relu_backward": Formula("{self} > 0 ? {grad_output} : {grad_output} * {negative_slope}"),
    "sigmoid_backward": Formula("M(cast<T>({grad_output} * M(cast<T>(1 - {output})))) * {output}"),
    "tanh_backward": Formula("{grad_output} * " + _SLOPE_OF_TANH),
    "silu_backward": Formula("{grad_output} * " + _SIGMOID + " * fma({self}, 1 - " + _SIGMOID + ", M(1))"),
    "gelu_backward": by("approximate", {"none": Formula("{grad_output} * " + _SLOPE_OF_GELU)}),
    "native_dropout_backward": Formula("M({mask:bool}) * {grad_output} * {scale}"),
    # Copies and constants
    **dict.fromkeys(("clone", "_to_copy"), fill("self")),
    "copy": fill("src"),
    "fill": fill("value"),
    "scalar_tensor": fill("s"),
    **dict.fromkeys(("full", "full_like", "new_full"), fill("fill_value")),
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), fill(0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), fill(1)),
    # Moving elements
    "cat": movement.cat,
    "stack": movement.stack,
    "flip": movement.flip,
    "roll": movement.roll,
    "repeat": movement.repeat,
    "constant_pad_nd": movement.pad,
    "tril": partial(movement.triangle, comparison="<="),
    "triu": partial(movement.triangle, comparison=">="),
    "slice_backward": movement.slice_backward,
    "select_backward": movement.select_backward,
    "embedding": movement.embedding,
    "index_select": movement.index_select,
    "gather": movement.gather,
    "index": movement.index,
    "index_copy": movement.index_copy,
    # Reductions and norms
    "sum": reductions.row_sum,
    "mean": partial(reductions.row_sum, is_mean=True),
    "native_layer_norm": reductions.layer_norm,
    "native_batch_norm": reductions.batch_norm,
    "cudnn_batch_norm": partial(reductions.batch_norm, is_cudnn=True),
    "max_pool2d_with_indices": reductions.max_pool,
    "avg_pool2d": reductions.average_pool,
    # Optimizers
    "_fused_adam": adam.step,
    "_fused_adamw": partial(adam.step, is_decoupled=True),
}

# Those whose `_foreach_` op computes the same.
FOR_LISTS = {"neg", "sqrt", "reciprocal", "zero", "copy"}
FOR_LISTS |= {"add", "sub", "mul", "div", "pow", "lerp", "addcmul", "addcdiv"}
