"""The examples work, and notice when they do not. GRAPHREPLAY_EMBED_MODEL names a local copy of the model."""

import importlib.util
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import graphreplay as gr

EXAMPLES = Path(__file__).parent.parent / "examples"


def skip_unless_fetched(example, model, hint=""):
    try:
        example["load"](model)
    except OSError as error:
        pytest.skip(f"cannot fetch {model}{hint} ({error})")


@pytest.fixture(scope="module")
def run_embed():
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    example = runpy.run_path(str(EXAMPLES / "embed.py"))
    model = os.environ.get("GRAPHREPLAY_EMBED_MODEL")
    if not model:
        model = example["DEFAULT_MODEL"]
        skip_unless_fetched(example, model, "; set GRAPHREPLAY_EMBED_MODEL to a folder that holds it")
    return lambda: example["main"](model)


def test_embed_replays_and_matches_eager(run_embed, capsys):
    run_embed()
    assert "on the warm windowsill.  ~  A kitten is napping" in capsys.readouterr().out


def test_embed_fails_when_nothing_replays(run_embed, monkeypatch):
    graphed = gr.graphed
    monkeypatch.setattr(gr, "graphed", lambda function, **options: graphed(function, backend="off"))
    with pytest.raises(SystemExit, match="did not replay"):
        run_embed()


def test_embed_fails_when_results_are_wrong(run_embed, monkeypatch):
    graphed = gr.graphed

    def graph_with_shuffled_columns(function, **options):
        return graphed(lambda batch: function(batch).roll(1, 1), **options)

    monkeypatch.setattr(gr, "graphed", graph_with_shuffled_columns)
    with pytest.raises(SystemExit, match="differ from eager"):
        run_embed()


@pytest.fixture(params=["digits.py", "ppo.py"])
def training_example(request):
    pytest.importorskip("sklearn")
    return runpy.run_path(str(EXAMPLES / request.param))["main"]


def test_training_examples_match_their_plain_runs(training_example, capsys):
    training_example()
    assert "All 500 losses equal the plain ones exactly." in capsys.readouterr().out


def test_training_examples_notice_a_step_that_is_taken_twice(training_example, monkeypatch):
    graphed = gr.graphed

    def doubling(backend):
        return lambda function: graphed(lambda *args: (function(*args), function(*args))[0], backend=backend)

    monkeypatch.setattr(gr, "graphed", doubling)
    with pytest.raises(SystemExit, match="curves differ"):
        training_example()


def graphed_fast(example):
    return gr.graphed(backend=example["BACKEND"], optimize="fast")


def assert_replayed_fast(step):
    report = gr.report(step)
    assert report.replays > 490 and any(each.startswith("fast") for each in report.graphs[0].passes), str(report)


@pytest.mark.gpu
def test_digits_are_learned_as_well_with_other_rounding():
    pytest.importorskip("sklearn")
    from graphreplay.frameworks.torch import private

    example = runpy.run_path(str(EXAMPLES / "digits.py"))
    _, plain_curve, plain_accuracy, _ = example["train"](lambda step: step)
    step, curve, accuracy, _ = example["train"](graphed_fast(example))
    assert curve[-50:].mean() < 1.2 * plain_curve[-50:].mean() and accuracy > plain_accuracy - 0.02
    if private.DRIVER_CAN_CAPTURE:  # Otherwise its dropout keeps it exact.
        assert_replayed_fast(step)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["Aiming", "Naming"])
def test_policies_are_learned_as_well_with_other_rounding(kind):
    example = runpy.run_path(str(EXAMPLES / "ppo.py"))
    _, _, plain = example["train"](example[kind], lambda function: function)
    (_, update), _, rewards = example["train"](example[kind], graphed_fast(example))
    assert rewards[-1] - rewards[0] > 0.95 * (plain[-1] - plain[0]) > 0
    assert_replayed_fast(update)


def test_solve_uses_one_graph(capsys):
    runpy.run_path(str(EXAMPLES / "solve.py"))["main"]()
    assert "1 captured, 4 replayed" in capsys.readouterr().out


@pytest.fixture(scope="module")
def run_generate():
    """Real weights in rehearsal, and random ones on a GPU."""
    pytest.importorskip("transformers")
    example = runpy.run_path(str(EXAMPLES / "generate.py"))
    model = example["RANDOM_LLAMA" if gr.is_supported() else "DEFAULT_MODEL"]
    skip_unless_fetched(example, model)
    return lambda: example["main"](model)


def test_generate_replays_its_decode_steps(run_generate, capsys):
    run_generate()
    assert "1 captured, 67 replayed" in capsys.readouterr().out


def test_generate_fails_when_nothing_replays(run_generate, monkeypatch):
    graphed = gr.graphed
    monkeypatch.setattr(gr, "graphed", lambda model, **options: graphed(model, backend="off"))
    with pytest.raises(SystemExit, match="did not replay"):
        run_generate()


@pytest.mark.gpu
def test_the_hidet_adapter():
    """In a process of its own, since an adapter stays registered."""
    if importlib.util.find_spec("hidet") is None:
        pytest.skip("needs hidet")
    done = subprocess.run([sys.executable, EXAMPLES / "hidet_adapter.py"], capture_output=True, text=True, timeout=170)
    assert done.returncode == 0 and "2 captured" in done.stdout, done.stdout + done.stderr
