"""Hugging Face encoders, pipelines and sentence-transformers, each with `buckets="auto"` alone."""

import random

import pytest
import torch
from helpers import assert_same, counts
from helpers.outcomes import expect_fallbacks

import graphreplay as gr

transformers = pytest.importorskip("transformers")

WORDS = [first + second for first in "bdfgk" for second in "aeiou"]
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
TINY |= {"vocab_size": 32, "initializer_range": 0.5}
CALLS = 24


def model_of(family, task, device, **more):
    config = getattr(transformers, f"{family}Config")(**TINY, **more)
    return getattr(transformers, family + task)(config).to(device).eval()


def tokenizer():
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    return transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})


def sentences(count, seed=0):
    choices = random.Random(seed)
    return [" ".join(choices.choices(WORDS, k=choices.randint(7, 14))) for _ in range(count)]


def serve(fast, model, rand, names, labels=None, lengths=(9, 16)):
    """Each call must agree. Returns how many replayed."""
    sizes, before = random.Random(0), counts(fast)[1]
    for _ in range(CALLS):
        rows, length = sizes.randint(3, 4), sizes.randint(*lengths)
        mask = (rand(rows, length) > -1).long().sort(descending=True).values
        given = {"attention_mask": mask, "token_type_ids": rand(rows, length, 2).argmax(-1)}
        batch = {"input_ids": rand(rows, length, 29).argmax(-1) + 3, **{name: given[name] for name in names}}
        if labels is not None:
            batch["labels"] = labels(rows, length)
        with torch.no_grad():
            assert_same(fast(**batch), model(**batch), tolerance=1e-4)
    return counts(fast)[1] - before


@pytest.mark.parametrize(
    ("family", "task", "has_labels"),
    [
        ("Bert", "ForSequenceClassification", False),
        ("Bert", "ForSequenceClassification", True),
        ("Bert", "ForTokenClassification", True),
        ("Roberta", "ForTokenClassification", False),
        ("Electra", "ForQuestionAnswering", False),
    ],
)
def test_classifiers_and_taggers(graphed, device, rand, family, task, has_labels):
    model, names = model_of(family, task, device), ["attention_mask", "token_type_ids"]
    labels = (lambda *shape: rand(*shape[: 1 + ("Token" in task)], 2).argmax(-1)) if has_labels else None
    fast = graphed(model, buckets="auto")
    assert serve(fast, model, rand, names, labels) >= CALLS - 8
    (text,) = gr.report(fast).buckets
    assert "'input_ids': 'batch seq'" in text
    assert serve(graphed(model, buckets=eval(text)), model, rand, names, labels) >= CALLS - 4


def test_without_a_mask_only_the_batch_is_padded(graphed, device, rand):
    model = model_of("Bert", "ForSequenceClassification", device)
    fast = graphed(model, buckets="auto")
    with expect_fallbacks("padding"):
        assert serve(fast, model, rand, [], lengths=(9, 10)) >= 8
    assert "{'input_ids': 'batch _'}" in gr.report(fast).buckets[0]


def test_a_loss_that_ignores_no_label_leaves_the_batch_unpadded(graphed, device, rand):
    model = model_of("Bert", "ForSequenceClassification", device, num_labels=1)
    fast = graphed(model, buckets="auto")
    with expect_fallbacks("padding"):
        assert serve(fast, model, rand, ["attention_mask"], lambda rows, _: rand(rows)) >= 10
    assert "'input_ids': '_ seq'" in gr.report(fast).buckets[0]


@pytest.mark.parametrize(
    ("task", "head", "options"),
    [
        ("text-classification", "ForSequenceClassification", {"batch_size": 3}),
        ("token-classification", "ForTokenClassification", {}),
    ],
)
def test_pipelines(graphed, device, task, head, options):
    def flat(results):
        return [item for each in results for item in (each if type(each) is list else [each])]

    pipe = transformers.pipeline(task, model=model_of("Bert", head, device), tokenizer=tokenizer(), device=device)
    want = flat(pipe(sentences(50), **options))
    pipe.model = graphed(pipe.model, buckets="auto")
    got = flat(pipe(sentences(50), **options))
    assert [each.pop("score") for each in got] == pytest.approx([each.pop("score") for each in want], abs=1e-4)
    assert got == want and counts(pipe.model)[1] > counts(pipe.model)[2] and gr.report(pipe.model).buckets


def encodes(graphed, model, texts):
    want = model.encode(texts, batch_size=4, convert_to_tensor=True)
    fast = graphed(model, buckets="auto")
    for _ in range(2):
        assert_same(fast.encode(texts, batch_size=4, convert_to_tensor=True), want, tolerance=1e-4)
    tokens = [each.encode(texts[:7], batch_size=4, output_value="token_embeddings") for each in (fast, model)]
    assert_same(*tokens, tolerance=1e-4)
    again = graphed(model, buckets=eval(gr.report(fast).buckets[0]))
    for _ in range(2):
        assert_same(again.encode(texts, batch_size=4, convert_to_tensor=True), want, tolerance=1e-4)
    return all(counts(each)[1] > counts(each)[2] for each in (fast, again))


def test_sentence_transformers(graphed, device, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    tokenizer().save_pretrained(tmp_path)
    model_of("Bert", "Model", "cpu").save_pretrained(tmp_path)
    assert encodes(
        graphed, library.SentenceTransformer(str(tmp_path), device=device, local_files_only=True), sentences(38)
    )


def test_a_pretrained_sentence_transformer(graphed, device):
    library, name = pytest.importorskip("sentence_transformers"), "sentence-transformers/all-MiniLM-L6-v2"
    try:
        transformers.AutoConfig.from_pretrained(name)
        model = library.SentenceTransformer(name, device=device)
    except OSError as error:
        pytest.skip(f"cannot fetch {name} ({error})")
    assert encodes(graphed, model, [f"There were {'very ' * (n % 11)}many cats in {n}." for n in range(30)])
