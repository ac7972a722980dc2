"""Models and options of many kinds give the plain call's tokens and logits, and their steps replay."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import assert_same
from helpers.pytorch import inputs

import graphreplay as gr
from behaviour.generation.shared import (
    DETAILS,
    TOLERANCE,
    VOCABULARY,
    agree,
    decoder,
    plain_data,
    prompt,
    serves,
    t5,
    transformers,
)

MODELS = {
    "llama": decoder,
    "eager attention": lambda device: decoder(device, attn_implementation="eager"),
    "gpt2": lambda device: decoder(device, "GPT2", bos_token_id=1),
    "sliding window": lambda device: decoder(device, "Mistral", sliding_window=8),
    "mixed windows": lambda device: decoder(device, "Gemma2", sliding_window=8, head_dim=16),
    "recurrent layers": lambda device: decoder(device, "Lfm2", full_attn_idxs=[1]),
    "t5": t5,
}


@pytest.mark.parametrize("name", MODELS)
def test_padded_batches(graphed, device, name):
    model = MODELS[name](device)
    serves(fast := graphed(model), model, device, batch=3)
    assert gr.report(fast).captures == 1


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_p": 0.9, "temperature": 0.7},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "output_scores": True},
        {"num_beams": 3},
        {"output_hidden_states": True},
        {"prefill_chunk_size": 8},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options(graphed, device, options):
    model = decoder(device)
    serves(graphed(model, strict=True), model, device, **options)


def test_beams_over_an_encoder(graphed, device):
    model = t5(device)
    serves(graphed(model), model, device, batch=2, num_beams=2)


def test_guidance_uses_two_caches(graphed, device):
    model = decoder(device)
    fast = graphed(model)
    replays = [agree(fast, model, prompt(device), guidance_scale=2.0) for _ in range(2)]
    assert replays[1] == 18


def test_an_early_stop(graphed, device):
    model, request = decoder(device), prompt(device, batch=2, new=20)

    def end_one_row_and_then_the_other(ids, scores):
        scores[:, 1] = -1e9
        if ids.shape[1] in (9, 14):
            scores[int(ids.shape[1] == 9), 1] = 1e9
        return scores

    options = {"eos_token_id": 1, "logits_processor": [end_one_row_and_then_the_other]}
    assert agree(graphed(model), model, request, **options) == 7


def test_the_method_alone_and_optimize_fast(graphed, device):
    model = decoder(device)
    fast = copy.copy(model)
    fast.generate = graphed(model.generate, optimize="fast")
    for length in (5, 7):
        request = prompt(device, length) | DETAILS
        assert_same(fast.generate(**request).logits, model.generate(**request).logits, tolerance=TOLERANCE)
    assert gr.report(fast.generate).replays == 16


def test_a_streamer_and_a_processor_see_each_token_once(graphed, device):
    def run(model, request):
        seen = []

        class Streamer:
            def put(self, tokens):
                seen.append(tokens.tolist())

            def end(self):
                seen.append("end")

        def processor(ids, scores):
            seen.append(ids.shape)
            return scores.roll(len(seen), -1)

        model.generate(**request, streamer=Streamer(), logits_processor=[processor])
        return seen

    model, request = decoder(device), prompt(device)
    assert run(fast := graphed(model), request) == run(model, request)
    assert gr.report(fast).replays == 7


def test_new_weights_and_modes_are_honoured(graphed, device):
    model = decoder(device)
    fast = graphed(model)
    with torch.inference_mode():
        serves(fast, model, device)
    model.model.norm.weight.data.neg_()
    serves(fast, model, device)


def test_peft_with_its_adapter_on_and_off(graphed, device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(decoder(device), config).eval()
    serves(fast := graphed(model), model, device)
    with model.disable_adapter():
        serves(fast, model, device)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 3], ids=["no mask", "padded"])
@pytest.mark.parametrize("family", ["Llama", "Bart"])
def test_a_prompt_in_half_precision_needs_no_plan_from_cudnn(batch, family):
    if family == "Llama":
        model = decoder("cuda", hidden_size=128).half()
    else:
        sizes = {f"{half}_{name}": 2 for half in ("encoder", "decoder") for name in ("layers", "attention_heads")}
        config = transformers.BartConfig(vocab_size=VOCABULARY, d_model=128, init_std=0.1, **sizes)
        model = transformers.BartForConditionalGeneration(config).cuda().half().eval()
    request = prompt("cuda", 23, batch, new=1) | DETAILS
    if family == "Bart":
        request["decoder_input_ids"] = request["input_ids"][:, -2:]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = gr.graphed(model).generate(**request)
    names = {each.name for each in profile.events() if "scaled_dot_product" in each.name}
    assert names and not any("cudnn" in name for name in names)
    torch.testing.assert_close(got.logits, model.generate(**request).logits, atol=0.05, rtol=0.02)


def test_whisper(graphed, device):
    sizes = {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 32, "init_std": 0.2}
    sizes |= {f"{half}_{name}": 2 for half in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(vocab_size=VOCABULARY, begin_suppress_tokens=None, **sizes, **tokens)
    model = transformers.WhisperForConditionalGeneration(config).to(device).eval()
    fast = graphed(model)
    for _ in range(2):
        sound = torch.randn(2, 8, 20, generator=inputs).to(device)
        replays = agree(fast, model, {"input_features": sound, "max_new_tokens": 10, "min_new_tokens": 10})
    assert replays == 9


def test_a_pipeline(graphed, device):
    tokenizers = pytest.importorskip("tokenizers")
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="0")
    model = decoder(device)
    fast = graphed(model)
    pipes = [
        transformers.pipeline("text-generation", each, tokenizer=tokenizer, device=device) for each in (fast, model)
    ]
    for text in ("3 4 5", "9 8 7 6"):
        got, want = (pipe(text, max_new_tokens=10, do_sample=False) for pipe in pipes)
        assert got == want
    assert gr.report(fast).replays == 16


def test_requests_from_several_threads(graphed, device):
    model, threads = decoder(device), 3
    fast, requests = graphed(model), [prompt(device, 3 + n, new=20) | DETAILS for n in range(4 * threads)]
    together = threading.Barrier(threads, timeout=60)

    def wait_for_the_others(ids, scores):
        together.wait()
        return scores

    with ThreadPoolExecutor(threads) as pool:
        outputs = list(pool.map(lambda each: fast.generate(**each, logits_processor=[wait_for_the_others]), requests))
    for request, output in zip(requests, outputs, strict=True):
        assert_same(output.logits, model.generate(**request).logits, tolerance=TOLERANCE)
    report = gr.report(fast)
    assert report.captures == threads
    assert report.replays > 15 * len(requests), report


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda fast: pickle.loads(pickle.dumps(fast))], ids=["copy", "pickle"]
)
def test_a_copy_has_graphs_of_its_own(graphed, device, clone):
    model = decoder(device)
    serves(fast := graphed(model), model, device)
    serves(clone(fast), model, device)
    assert gr.report(fast).replays == 25


def test_a_loop_of_the_users_own_reaches_the_graphed_forward(graphed, device):
    class Refiner(transformers.LlamaForCausalLM):
        @torch.no_grad()
        def generate(self, ids):
            for _ in range(10):
                ids = self(ids, use_cache=False).logits.argmax(-1)
            return ids

    model, ids = Refiner(decoder(device).config).to(device).eval(), prompt(device)["input_ids"]
    assert_same((fast := graphed(model)).generate(ids), model.generate(ids))
    assert gr.report(fast).replays >= 6


def test_a_custom_loop_reaches_the_graphed_forward(graphed, device):
    @torch.no_grad()
    def loop(model, input_ids, **_):
        for _ in range(10):
            input_ids = model(input_ids, use_cache=False).logits.argmax(-1)
        return input_ids

    model = decoder(device)
    assert agree(graphed(model), model, prompt(device), custom_generate=loop) >= 6


def test_autocast(graphed, device):
    model, request = decoder(device), prompt(device) | DETAILS
    fast = graphed(model)
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        options = {"prefix_allowed_tokens_fn": lambda row, ids: [len(ids)]}  # so that no near tie matters
        got, want = (each.generate(**request, **options) for each in (fast, model))
    assert_same(plain_data(got), plain_data(want), tolerance=0.2)
    assert gr.report(fast).replays == 7
