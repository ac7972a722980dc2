"""What is measured. Weights are random, so nothing is downloaded."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

Function = Callable[[Tensor], Tensor]


PROMPT_TOKENS, CACHE_TOKENS = 16, 1024
LLAMA = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


@dataclass(frozen=True)
class Workload:
    function: Function
    make_input: Callable[[], Tensor]
    reset: Callable[[], None] = lambda: None
    """Puts the function's state back, in place, because graphs hold its addresses."""
    most_calls: float = math.inf
    """From one reset to the next."""
    model: nn.Module | None = None
    """That the function calls, where a check needs it in another precision."""


@dataclass(frozen=True, kw_only=True)
class Decoding(Workload):
    """Its function returns only a token, so a check also needs the logits and what a step writes to the cache."""

    logits: Function
    layers: list
    make_prompt: Callable[[], Tensor]
    prefill: Callable[[Tensor], None]
    """Leaves only this prompt in the cache."""


def model_dtype(device):
    return torch.float16 if device == "cuda" else torch.float32


def frozen(model, device):
    return model.to(device, model_dtype(device)).eval().requires_grad_(False)


@contextlib.contextmanager
def building_on(device):
    """Random weights take many seconds on the CPU. A later cast would leave holes that hide a peer's memory."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(model_dtype(device))
    try:
        with torch.device(device):
            yield
    finally:
        torch.set_default_dtype(before)


def random_floats(shape, device):
    return partial(torch.randn, shape, device=device, dtype=model_dtype(device))


def random_tokens(length, device):
    return partial(torch.randint, 0, 30000, (1, length), device=device)


def policy(device):
    model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 8))
    return Workload(frozen(model, device), random_floats((16, 64), device))


def pointwise(device):
    return Workload(lambda x: (x * 2).sin(), partial(torch.randn, 2**26, device=device, dtype=torch.float32))


def bert_model(device):
    from transformers import BertConfig, BertModel

    with building_on(device):
        return frozen(BertModel(BertConfig()), device)


def bert(device):
    model = bert_model(device)
    return Workload(lambda ids: model(ids).last_hidden_state, random_tokens(128, device))


def bert_masked(device):
    """As it is served. Without a mask, a capture by hand sends attention down a slow path."""
    model, mask = bert_model(device), (torch.arange(128, device=device) < 100).long()[None]
    return Workload(lambda ids: model(ids, attention_mask=mask).last_hidden_state, random_tokens(128, device))


def llama_model(device, **options):
    from transformers import LlamaConfig, LlamaForCausalLM

    with building_on(device):
        return frozen(LlamaForCausalLM(LlamaConfig(**LLAMA | options)), device)


def llama(device):
    model = llama_model(device, use_cache=False)
    return Workload(lambda ids: model(ids).logits, random_tokens(8, device))


def decode(device, sizes=LLAMA):
    """One greedy step with a static cache, after a prompt."""
    from transformers import StaticCache

    model = llama_model(device, **sizes)
    cache = StaticCache(model.config, max_cache_len=CACHE_TOKENS)

    def logits(ids):
        return model(ids, past_key_values=cache).logits[:, -1:]

    def step(ids):
        return logits(ids).argmax(-1)

    def prefill(prompt):
        cache.reset()
        logits(prompt)

    make_prompt = random_tokens(PROMPT_TOKENS, device)
    step(make_prompt())
    # Each layer keeps its position in a tensor, which a step advances in place.
    state = [each for layer in cache.layers for each in (layer.keys, layer.values, layer.cumulative_length)]
    saved = [each.clone() for each in state]

    def reset():
        for live, after_prompt in zip(state, saved, strict=True):
            live.copy_(after_prompt)

    room = CACHE_TOKENS - PROMPT_TOKENS
    return Decoding(
        step,
        random_tokens(1, device),
        reset,
        room,
        logits=logits,
        layers=cache.layers,
        make_prompt=make_prompt,
        prefill=prefill,
    )


def decode_1b(device):
    return decode(device, LLAMA_1B)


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


WORKLOADS = {
    build.__name__: build
    for build in (policy, pointwise, bert, bert_masked, llama, decode, decode_1b, resnet50, inception_v3)
}
