"""Small variants of many architectures, with random weights, so nothing is downloaded."""

from functools import partial

import torch
from torch import bfloat16, float16, float32, nn

from benchmarks.workloads import Workload

DTYPES = {"float16": float16, "float32": float32, "bfloat16": bfloat16}
BATCH, TOKENS, VOCABULARY = 2, 24, 1000
ENCODER = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = ENCODER | {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 32, "use_cache": False}


def awakened(model, dtype, device):
    """Many models start with their branches scaled to nothing, which would hide a wrong result in one."""
    model.eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if parameter.abs().max() < 1e-3:
            fan_in = parameter[0].numel() if parameter.ndim else 1
            parameter.normal_(std=0.02 if name.endswith("bias") else 0.3 / fan_in**0.5)
    return model.to(device, dtype)


def image_workload(model, size, dtype, device):
    model = awakened(model, dtype, device)
    make_input = partial(torch.randn, BATCH, 3, size, size, dtype=dtype, device=device)
    # Without statistics of its own activations, an untrained network's signal dies out or overflows.
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        model(make_input())
    return Workload(model.eval(), make_input, model=model)


def from_torchvision(name, device, dtype, size=96, **options):
    from torchvision import models

    return image_workload(models.get_model(name, **options), size, dtype, device)


def from_timm(name, device, dtype, size=96, resets_norms=False, **options):
    import timm

    model = timm.create_model(name, **options)
    if resets_norms:
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.reset_parameters()
    return image_workload(model, size, dtype, device)


def from_transformers(name, device, dtype, inputs=("input_ids",), **options):
    from transformers import AutoConfig, AutoModel

    model = awakened(AutoModel.from_config(AutoConfig.for_model(name, **options)), dtype, device)
    make_input = partial(torch.randint, 3, VOCABULARY, (BATCH, TOKENS), device=device)
    return Workload(lambda ids: model(**dict.fromkeys(inputs, ids)).last_hidden_state, make_input, model=model)


TORCHVISION = [
    ("resnet18", bfloat16, {}),
    ("resnext50_32x4d", float16, {}),
    ("densenet121", float16, {}),
    ("googlenet", float32, {"aux_logits": False, "init_weights": False}),
    ("squeezenet1_1", float32, {}),
    ("shufflenet_v2_x0_5", float16, {}),
    ("mobilenet_v2", float32, {}),
    ("mobilenet_v3_small", float16, {}),
    ("efficientnet_b0", float16, {}),
    ("regnet_y_400mf", bfloat16, {}),
    ("mnasnet0_5", float32, {}),
    ("swin_t", float32, {}),
]
TIMM = [
    ("vit_tiny_patch16_224", float16, {"img_size": 96, "depth": 3}),
    ("convnext_atto", float16, {}),
    ("mixer_s32_224", float32, {"img_size": 96}),
    ("poolformer_s12", float32, {}),
    ("pvt_v2_b0", float16, {}),
    ("xcit_nano_12_p16_224", float32, {}),
    ("mobilevit_xxs", float16, {"size": 128}),
    ("ghostnet_050", float16, {}),
    # Its own scales leave channels with no variance, and normalizing those overflows float16.
    ("repvgg_a0", bfloat16, {"resets_norms": True}),
    ("dla34", float32, {}),
    ("res2net50_48w_2s", float32, {}),
    ("hrnet_w18_small", float32, {}),
]
SEQUENCE_TO_SEQUENCE = {"inputs": ("input_ids", "decoder_input_ids"), "vocab_size": VOCABULARY, "use_cache": False}
TRANSFORMERS = [
    ("roberta", float16, TEXT),
    ("albert", float32, TEXT),
    ("distilbert", bfloat16, TEXT),
    ("electra", float32, TEXT),
    ("mpnet", float16, TEXT),
    ("gpt2", float16, TEXT | {"use_cache": False}),
    ("gpt_neox", float32, TEXT | {"use_cache": False}),
    ("mistral", bfloat16, DECODER),
    ("qwen3", bfloat16, DECODER),
    ("gemma2", bfloat16, DECODER),
    ("phi3", float16, DECODER),
    ("t5", float32, SEQUENCE_TO_SEQUENCE | {"d_model": 128, "d_ff": 256, "num_layers": 2, "num_heads": 4}),
    ("bart", bfloat16, SEQUENCE_TO_SEQUENCE | {"d_model": 128, "encoder_layers": 2, "decoder_layers": 2}),
]

# Each takes a device, and a `dtype` if not its own.
ARCHITECTURES = {
    f"{library}/{name}": partial(build, name, dtype=dtype, **options)
    for library, build, entries in [
        ("torchvision", from_torchvision, TORCHVISION),
        ("timm", from_timm, TIMM),
        ("transformers", from_transformers, TRANSFORMERS),
    ]
    for name, dtype, options in entries
}
