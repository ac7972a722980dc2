"""The rule of each op that may be approximated. All its floats have 16 or 32 bits."""

from functools import partial

from graphreplay.frameworks.torch.fusion.approximate import pooling, products, reductions
from graphreplay.frameworks.torch.fusion.call import Rule

PRODUCTS = ("mm", "addmm")
_KERNELS = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
ATTENTION = tuple(f"_scaled_dot_product_{each}" for each in _KERNELS)

APPROXIMATE_RULES: dict[str, Rule] = {
    **dict.fromkeys(PRODUCTS, products.matrix_product),
    **dict.fromkeys(ATTENTION, products.attention),
    "bmm": products.outer_product,
    "sum": reductions.total,
    "mean": reductions.mean,
    "linalg_vector_norm": reductions.length,
    "var": reductions.variance,
    "std": partial(reductions.variance, text="sqrt({variance})"),
    "_softmax": reductions.softmax,
    "_log_softmax": partial(reductions.softmax, is_log=True),
    "_softmax_backward_data": reductions.softmax_backward,
    "_log_softmax_backward_data": partial(reductions.softmax_backward, is_log=True),
    "native_layer_norm": reductions.norm,
    "native_group_norm": reductions.norm,
    "_fused_rms_norm": partial(reductions.norm, is_centred=False),
    "native_layer_norm_backward": reductions.norm_backward,
    "native_group_norm_backward": reductions.norm_backward,
    "_fused_rms_norm_backward": partial(reductions.norm_backward, is_centred=False),
    "_adaptive_avg_pool2d": pooling.adaptive_average,
    "avg_pool2d_backward": pooling.average_backward,
    "max_pool2d_with_indices_backward": pooling.max_backward,
}
