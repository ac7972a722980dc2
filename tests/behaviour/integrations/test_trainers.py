"""The training loops of Hugging Face and Lightning, with one line added. The models are tiny."""

import pytest
import torch
from helpers.whole_runs import assert_mostly_replays, compare_runs
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


@pytest.fixture
def hugging_face(device, tmp_path):
    """`hugging_face(model, **arguments)`: a trainer that accumulates gradients, on padded batches."""
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("accelerate")

    def make(wrap_model=lambda model: model, **arguments):
        sizes = {
            "vocab_size": 32,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        }
        model = wrap_model(transformers.BertForSequenceClassification(transformers.BertConfig(**sizes)))
        data = [
            {
                "input_ids": torch.randint(32, (8,)),
                "attention_mask": (torch.arange(8) < 4 + i % 4).long(),
                "labels": i % 2,
            }
            for i in range(48)
        ]
        settings = transformers.TrainingArguments(
            str(tmp_path),
            per_device_train_batch_size=4,
            per_device_eval_batch_size=4,
            gradient_accumulation_steps=2,
            optim="sgd",  # Adam would magnify the rounding of gradients that are nearly zero.
            learning_rate=0.5,
            use_cpu=device == "cpu",
            report_to=[],
            disable_tqdm=True,
            **arguments,
        )
        return transformers.Trainer(model, settings, train_dataset=data, eval_dataset=data[:16])

    yield make
    # Accelerate keeps the device and the precision for the whole process.
    pytest.importorskip("accelerate.state").AcceleratorState._reset_state(reset_partial_state=True)


def outcome_of(trainer):
    losses = [each[key] for each in trainer.state.log_history for key in each if key.endswith("loss")]
    return dict(trainer.model.state_dict()), torch.tensor(losses)


@pytest.mark.parametrize("bf16", [False, True])
def test_a_hugging_face_trainer_with_a_graphed_model(graphed, hugging_face, tmp_path, bf16):
    def run(wrap):
        each_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_strategy": "epoch"}
        trainer = hugging_face(wrap, num_train_epochs=4, bf16=bf16, **each_epoch)
        trainer.train()
        saved = trainer.model.from_pretrained(tmp_path / "checkpoint-24")
        return outcome_of(trainer), dict(saved.state_dict()), saved.config.architectures

    report = compare_runs(run, graphed, tolerance=2e-2 if bf16 else 1e-4)
    assert_mostly_replays(report, 0.85)
    assert sum(graph.backward_replays for graph in report.graphs)


def test_a_hugging_face_trainer_with_a_graphed_step(graphed, hugging_face, device):
    def run(wrap):
        trainer = hugging_face(num_train_epochs=3, save_strategy="no", fp16=device == "cuda")
        trainer.training_step = wrap(trainer.training_step)
        trainer.train()
        return outcome_of(trainer)

    assert_mostly_replays(compare_runs(run, graphed, tolerance=2e-2 if device == "cuda" else 1e-4), 0.75)


@pytest.fixture
def classifier():
    lightning, torchmetrics = pytest.importorskip("lightning"), pytest.importorskip("torchmetrics")

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 3))
            self.score, self.seen = torchmetrics.F1Score("multiclass", num_classes=3, average="macro"), []

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch, batch_idx):
            loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
            self.log("loss", loss, on_epoch=True, prog_bar=True)
            self.log_dict({"twice": 2 * loss, "index": float(batch_idx)})
            return loss

        def validation_step(self, batch, batch_idx):
            self.score.update(self(batch[0]), batch[1])
            self.log("score", self.score)

        def on_train_batch_end(self, *args):
            self.seen.append({name: value.clone() for name, value in self.trainer.callback_metrics.items()})

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    return Classifier


@pytest.fixture
def fit(device, tmp_path):
    """`fit(model, **options)`: all that it logs and saves. The last training batch of an epoch is smaller."""

    def fit(model, **options):
        quiet = {
            "logger": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "num_sanity_val_steps": 0,
        }
        trainer = pytest.importorskip("lightning").Trainer(
            accelerator=device, devices=1, default_root_dir=tmp_path, **quiet, **options
        )
        data = (TensorDataset(torch.randn(rows, 8), torch.randint(3, (rows,))) for rows in (82, 80))
        trainer.fit(model, *(DataLoader(each, batch_size=4) for each in data))
        saved = torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]
        return dict(saved), model.seen, dict(trainer.callback_metrics)

    return fit


@pytest.mark.parametrize(
    ("step", "options"),
    [
        ("training_step", {"max_epochs": 7}),
        ("training_step", {"max_epochs": 2, "precision": "bf16-mixed", "accumulate_grad_batches": 2}),
        ("validation_step", {"max_epochs": 2}),
    ],
    ids=["training", "mixed precision", "validation"],
)
def test_a_lightning_step_that_logs(graphed, classifier, fit, step, options):
    def run(wrap):
        model = classifier()
        setattr(model, step, wrap(getattr(model, step)))
        return fit(model, **options)

    assert_mostly_replays(compare_runs(run, graphed, tolerance=2e-2 if "precision" in options else 1e-5), 0.7)


def test_a_graphed_lightning_module(graphed, classifier, fit):
    assert_mostly_replays(compare_runs(lambda wrap: fit(wrap(classifier()), max_epochs=2), graphed), 0.85)
