"""A hand-written decoding loop whose cache grows, so that it never replays, against the same loop run plainly."""

import functools
from time import perf_counter

import torch
import transformers

import graphreplay as gr
from benchmarks.stress.rig import close, kinds

_REQUESTS, _STEPS = 20, 30
_ALLOWED_RATIO = 1.25


def _decode(model, step, prompt):
    encoded = model.encoder(input_ids=prompt)
    token, cache, logits = torch.zeros_like(prompt[:, :1]), None, []
    for _ in range(_STEPS):
        output = step(encoder_outputs=encoded, decoder_input_ids=token, past_key_values=cache, use_cache=True)
        cache, token = output.past_key_values, output.logits[:, -1].argmax(-1, keepdim=True)
        logits.append(output.logits)
    return torch.cat(logits)


def _timed(rig, function, *args):
    rig.synchronize()
    start = perf_counter()
    result = function(*args)
    rig.synchronize()
    return perf_counter() - start, result


@torch.no_grad()
def growing_cache(rig):
    """The wrapper is new, so its time includes all that it spends on finding out."""
    sizes = {"vocab_size": 256, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 4, "num_heads": 4}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config).to(rig.device).eval()
    # Some lengths come back, and some do not.
    prompts = [torch.randint(1, 256, (1, 8 + number**2 % 11), device=rig.device) for number in range(_REQUESTS)]
    decode = functools.partial(_decode, model)
    # Loads the kernels, which would be charged to whichever side came first.
    for prompt in {each.shape: each for each in prompts}.values():
        decode(model, prompt)

    wrapping, fast = _timed(rig, rig.graphed, model)
    sides, seconds, logits = {"eager": model, "graphed": fast}, {"eager": 0.0, "graphed": wrapping}, {}
    for number, prompt in enumerate(prompts):
        for name in sorted(sides, reverse=number % 2):
            elapsed, logits[name] = _timed(rig, decode, sides[name], prompt)
            seconds[name] += elapsed
        rig.require(close(logits["graphed"], logits["eager"]), "a wrong answer")

    ratio = seconds["graphed"] / seconds["eager"]
    rig.require(ratio <= _ALLOWED_RATIO, f"it takes {ratio:.2f} times the plain time, over {_ALLOWED_RATIO}")
    rig.require("changing_state" in kinds(fast), f"no such fallback\n{gr.report(fast)}")
    rig.record(
        "{ratio:.2f}x the plain loop's {eager_s:.2f} s over {calls} calls, of which {replays} replayed",
        ratio=ratio,
        eager_s=seconds["eager"],
        calls=_REQUESTS * _STEPS,
        replays=gr.report(fast).replays,
    )
