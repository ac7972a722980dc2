"""optimize="fast" as users meet it. Rehearsal plans the same groups as the GPU, and runs their ops."""

import copy
import gc
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers.pytorch import executables, randn
from torch import nn

import graphreplay as gr
from graphreplay.frameworks.torch.cuda import captured, timing
from graphreplay.frameworks.torch.fusion.approximate import products, rules
from graphreplay.frameworks.torch.fusion.approximate.closeness import are_close
from graphreplay.ir.program import Fused
from graphreplay.tuning import TUNING

WIDTH, HEADS, GROUPS, CACHE = 64, 4, 2, 48
TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 8e-2, torch.float32: 1e-4}


def note_on(fast, name="fast"):
    (graph,) = gr.report(fast).graphs
    notes = dict(each.split(": ", 1) for each in graph.passes)
    assert name in notes and not {"fast", "not fast"} <= notes.keys(), graph.passes
    return notes[name]


class DecoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        size = WIDTH // HEADS
        self.query, self.out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.key, self.value = nn.Linear(WIDTH, GROUPS * size), nn.Linear(WIDTH, GROUPS * size)
        self.gate, self.up, self.down = nn.Linear(WIDTH, 96), nn.Linear(WIDTH, 96), nn.Linear(96, WIDTH)
        self.before, self.after = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.register_buffer("cache", torch.zeros(2, 1, GROUPS, CACHE, size))
        self.register_buffer("position", torch.zeros(1, dtype=torch.int64))

    def forward(self, x):
        normal = self.before(x)
        q, k, v = (each(normal).view(1, -1, 1, WIDTH // HEADS) for each in (self.query, self.key, self.value))
        k, v = (
            cache.index_copy_(2, self.position, new) for cache, new in zip(self.cache, (k.flip(-1), v), strict=True)
        )
        k, v = (each[:, :, None].expand(-1, -1, HEADS // GROUPS, -1, -1).flatten(1, 2) for each in (k, v))
        mask = torch.arange(CACHE, device=x.device)[None] <= self.position
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, mask).view(1, WIDTH))
        self.position += 1
        normal = self.after(x)
        return x + self.down(F.silu(self.gate(normal)) * self.up(normal))


def frozen(model, device, dtype=torch.float32):
    model = model.to(device, dtype).eval().requires_grad_(False)
    return model, model


def perceptron(device, dtype=torch.float32):
    return frozen(nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 8)), device, dtype)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_a_decoding_step_takes_six_kernels_and_copies_no_heads(twins, device, rand, dtype):
    def make():
        return (rand(1, WIDTH).to(dtype),)

    both = twins(lambda: frozen(DecoderLayer(), device, dtype), make=make, optimize="fast", tolerance=TOLERANCES[dtype])
    both.replays(calls=12)
    assert "7 of addmm" in note_on(both.fast) and "attention" in note_on(both.fast)
    (program,) = (each.program for each in executables(both.fast.forward))
    assert both.report.graphs[0].nodes <= 6 + 1, str(program)  # and one for the position
    made = [buffer for each in program.body if isinstance(each, Fused) for buffer in each.makes]
    assert max(each.nbytes for each in made) < CACHE * WIDTH


@pytest.mark.parametrize("change", [lambda w: w.mul_(2), lambda w: w.data.add_(0.25)], ids=["in place", "data"])
def test_a_changed_weight_counts_at_once(twins, device, rand, change):
    both = twins(lambda: perceptron(device), make=lambda: (rand(4, 32),), optimize="fast", tolerance=1e-4)
    both.follows(lambda model: change(model[2].weight))
    assert note_on(both.fast) == "2 of addmm"


def test_a_weight_that_the_graph_writes_counts_at_once(twins, rand):
    def build():
        weight = rand(64, 64) / 8

        def step(x):
            first = F.linear(x, weight)
            weight.copy_(weight.flip(0) * 0.75 + first.mean(0) / 8)
            return F.linear(first, weight)

        return step, weight

    both = twins(build, make=lambda: (rand(4, 64),), optimize="fast", tolerance=1e-4)
    both.replays(calls=9)
    assert "2 of mm" in note_on(both.fast)


def test_each_replay_gives_the_same_bits(graphed, device, rand):
    fast, inputs = graphed(perceptron(device)[0], optimize="fast"), [rand(16, 32) for _ in range(4)]
    first, *later = [[fast(x) for x in inputs] for _ in range(20)][1:]
    assert all(torch.equal(torch.stack(first), torch.stack(each)) for each in later)
    assert note_on(fast) and gr.report(fast).eager_calls == 2


@pytest.mark.parametrize("is_whole_step", [True, False], ids=["step", "module"])
def test_training_converges_as_it_does_plainly(graphed, device, is_whole_step):
    layers = nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 8), nn.LogSoftmax(-1)
    original, teacher = nn.Sequential(*layers).to(device), randn(device, 32, 8)
    batches = [randn(device, 16, 32) for _ in range(60)]

    def train(wrap_step, wrap_model):
        model = copy.deepcopy(original)
        optimizer, forward = torch.optim.SGD(model.parameters(), 0.1), wrap_model(model)

        @wrap_step
        def step(x):
            optimizer.zero_grad()
            loss = F.kl_div(forward(x), (x @ teacher).softmax(-1), reduction="batchmean")
            loss.backward()
            optimizer.step()
            return loss.detach()

        return torch.stack([step(x) for x in batches]), step if is_whole_step else forward

    wraps = [graphed(optimize="fast"), lambda each: each]
    (losses, fast), (wanted, _) = train(*wraps[:: 1 if is_whole_step else -1]), train(wraps[1], wraps[1])
    torch.testing.assert_close(losses, wanted, rtol=1e-3, atol=1e-3)
    assert losses[-10:].mean() < losses[:5].mean() / 2 and gr.report(fast).replays > 50 and "addmm" in note_on(fast)


def test_a_long_run_of_ops_between_two_products_is_split(pair, rand):
    weight = rand(32, 32)

    def simulate(x):
        x = x @ weight
        for _ in range(200):
            x = (x * 0.99).sin()
        return x @ weight

    both = pair(simulate, make=lambda: (rand(4, 32),), optimize="fast", tolerance=1e-4)
    both.replays()
    assert note_on(both.fast) == "2 of mm"


def test_an_op_that_cannot_be_fused_is_not_counted(pair, rand):
    weight = rand(8, 8)
    both = pair(lambda x: x @ weight + x.softmax(0), make=lambda: (rand(4, 8),), optimize="fast", tolerance=1e-4)
    both.replays()
    assert note_on(both.fast) == "1 of mm"


def test_control_flow_keeps_its_bits_and_says_so(pair, rand):
    weight = rand(8, 8)
    both = pair(
        lambda x: gr.cond(x.sum() > 0, lambda: x @ weight, lambda: -x), make=lambda: (rand(2, 8),), optimize="fast"
    )
    both.replays()
    assert note_on(both.fast, "not fast") == "it has control flow"


def test_a_call_with_nothing_to_gain_says_so(pair):
    both = pair(lambda x: x.sin() * 2, optimize="fast", tolerance=0)
    both.replays()
    assert note_on(both.fast, "not fast") == "there is no quicker kernel for any of its ops"


@pytest.mark.parametrize("value", ["Fast", "max-autotune", 1, None, ["fast"]], ids=repr)
def test_other_values_are_refused(value):
    with pytest.raises(gr.InputError, match="optimize must be True, False or 'fast'"):
        gr.graphed(abs, optimize=value)


def test_a_pickle_keeps_the_option(graphed, device, rand):
    fast = pickle.loads(pickle.dumps(graphed(perceptron(device)[0], optimize="fast")))
    for _ in range(4):
        fast(rand(2, 32))
    assert note_on(fast) == "2 of addmm"


@pytest.mark.parametrize(
    ("got", "wanted", "is_close"),
    [
        ([[1.0, 100.5]], [[1.5, 100.0]], True),
        ([[1.0, 100.0]], [[3.0, 100.0]], False),
        ([[2.0, -6e4]], [[1.0, -6e4]], False),
        ([[torch.nan, torch.nan, 1.0]], [[1.0, 1.0, 1.0]], False),
        ([[1.0, torch.nan, torch.inf]], [[1.0, torch.nan, torch.inf]], True),
        ([[torch.nan], [1.0] * 99], [[2.0], [1.0] * 99], False),
        ([[1.02e5]], [[1e5]], False),
        ([[1e-9], [1.0] * 99], [[-1e-9], [1.0] * 99], True),
        ([[0.0] * 99, [6.0]], [[0.005] * 99, [6.0]], False),
        ([[7]], [[8]], False),
        ([[7], [1.0]], [[8], [1.0]], True),
        ([[7, 7], [1.0]], [[8, 8], [1.0]], False),
    ],
)
def test_what_counts_as_close(got, wanted, is_close):
    assert are_close([(torch.tensor(x), torch.tensor(y)) for x, y in zip(got, wanted, strict=True)], 1e-2) == is_close


@pytest.mark.gpu
class TestOnGpu:
    @pytest.fixture
    def device(self):
        return "cuda"

    @pytest.fixture
    def both(self, twins, rand):
        return twins(lambda: perceptron("cuda"), make=lambda: (rand(4, 32),), optimize="fast", tolerance=1e-4)

    @pytest.mark.parametrize("is_bool", [True, False], ids=["bool", "lowest"])
    def test_a_query_that_later_has_all_keys_masked_out_gets_what_pytorch_gives(self, pair, rand, is_bool):
        def make(is_empty=False):
            keep = rand(2, 1, 4, 64) < 0.5
            keep[0, 0, 1] &= not is_empty
            mask = keep if is_bool else torch.where(keep, 0, torch.finfo(torch.bfloat16).min).bfloat16()
            return *(rand(2, 4, count, 64).bfloat16() for count in (4, 64, 64)), mask

        both = pair(lambda *x: F.scaled_dot_product_attention(*x), make=make, optimize="fast", tolerance=4e-2)
        both.replays()
        both.replays(lambda: make(is_empty=True))
        assert "attention" in note_on(both.fast)

    @pytest.mark.parametrize("optimize", [True, "fast"])
    def test_the_first_graph_is_freed_without_the_collector(self, rand, request, optimize):
        gc.collect(), gc.disable(), request.addfinalizer(gc.enable)
        weight = rand(32, 32)
        fast = gr.graphed(lambda x: (x @ weight).sin() * 2, optimize=optimize)
        for _ in range(4):
            fast(rand(4, 32))
        assert note_on(fast, "fused")
        assert not [each for each in gc.get_objects() if type(each) is captured.FinishedCudaCapture]

    def test_a_wrong_kernel_is_left_out(self, both, monkeypatch):
        def without_bias(call):
            call["self"] = None
            return products.matrix_product(call)

        monkeypatch.setitem(rules.APPROXIMATE_RULES, "addmm", without_bias)
        both.replays()
        assert note_on(both.fast, "not fast") == "2 ops, such as addmm, because its results differed in a trial"

    def test_a_graph_that_differs_on_the_real_inputs_is_given_up(self, pair, rand):
        """A sine shows the last bits of a large product."""
        weight = rand(4096, 64) * 1e6
        both = pair(
            lambda x: (x @ weight).sort().values.sin(), make=lambda: (rand(4, 4096),), optimize="fast", tolerance=0
        )
        both.replays()
        assert note_on(both.fast, "not fast") == "its results differed in a trial"

    def test_a_graph_that_can_have_no_trial_keeps_its_bits(self, both, monkeypatch):
        monkeypatch.setattr(captured, "_MOST_BACKUP_BYTES", -1)
        both.tolerance = 0
        both.replays()
        assert "more memory than a trial can back up" in note_on(both.fast, "not fast")

    @pytest.mark.parametrize("is_ours_quicker", [True, False])
    def test_timing_chooses(self, both, monkeypatch, is_ours_quicker):
        seconds = timing.Timer._seconds
        monkeypatch.setattr(TUNING, "chooses_by_timing", True)
        monkeypatch.setattr(
            timing.Timer, "_seconds", lambda self, x: seconds(self, x) + (bool(x.kernels) != is_ours_quicker)
        )
        both.replays()
        assert note_on(both.fast, "fast" if is_ours_quicker else "not fast")

    def test_deterministic_algorithms_fix_the_choice(self, both, monkeypatch, request):
        monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        monkeypatch.setattr(TUNING, "chooses_by_timing", True)
        monkeypatch.setattr(TUNING, "fusion_margin", 0)
        monkeypatch.setattr(timing.Timer, "_seconds", lambda self, group: pytest.fail("it was timed"))
        request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
        torch.use_deterministic_algorithms(True)
        both.replays()
        assert note_on(both.fast) == "2 of addmm"

    def test_convolutions_change_their_layout_but_not_that_of_the_result(self, twins, rand):
        def build():
            layers = nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU()
            return frozen(nn.Sequential(*layers), "cuda", torch.float16)

        both = twins(build, make=lambda: (rand(2, 16, 24, 24).half(),), optimize="fast", tolerance=1e-2)
        both.follows(lambda model: model[3].weight.data.mul_(-2))
        assert "convolution" in note_on(both.fast) and both.call()[0].is_contiguous()
