"""What is measured. Weights are random, so nothing is downloaded."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

Function = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Workload:
    function: Function
    make_input: Callable[[], Tensor]


def model_dtype(device):
    return torch.float16 if device == "cuda" else torch.float32


def frozen(model, device):
    return model.to(device, model_dtype(device)).eval().requires_grad_(False)


def random_floats(shape, device):
    return partial(torch.randn, shape, device=device, dtype=model_dtype(device))


def random_tokens(length, device):
    return partial(torch.randint, 0, 30000, (1, length), device=device)


def policy(device):
    model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 8))
    return Workload(frozen(model, device), random_floats((16, 64), device))


def pointwise(device):
    return Workload(lambda x: (x * 2).sin(), partial(torch.randn, 2**26, device=device, dtype=torch.float32))


def bert(device):
    from transformers import BertConfig, BertModel

    model = frozen(BertModel(BertConfig()), device)
    return Workload(lambda ids: model(ids).last_hidden_state, random_tokens(128, device))


def llama_model(layers=30, use_cache=False):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        use_cache=use_cache,
    )
    return LlamaForCausalLM(config)


def llama(device):
    model = frozen(llama_model(), device)
    return Workload(lambda ids: model(ids).logits, random_tokens(8, device))


def resnet50(device):
    from torchvision import models

    return Workload(frozen(models.resnet50(), device), random_floats((1, 3, 224, 224), device))


def inception_v3(device):
    from torchvision import models

    model = models.inception_v3(aux_logits=False, init_weights=False)
    # The default weights shrink the signal at every layer until fp16 returns the last bias whatever the input,
    # and a stale graph would pass the check. These keep its scale; the shapes and kernels are the same.
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    return Workload(frozen(model, device), random_floats((1, 3, 299, 299), device))


WORKLOADS = {build.__name__: build for build in (policy, pointwise, bert, llama, resnet50, inception_v3)}
