"""Each case runs a library's own loop on a small model with random weights, and returns a tensor of its results.

It imports its library itself, so that a missing one fails only that case.
"""

import logging
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn


@dataclass(frozen=True)
class Run:
    device: str
    line: str | None  # what to wrap, or None for the plain run
    graphed: Callable
    rounds: int
    end_round: Callable[[], None]

    def wrap(self, name, target):
        return self.graphed(target) if self.line and name in self.line.split(" and ") else target

    def size(self, on_gpu, on_cpu):
        return on_gpu if self.device == "cuda" else on_cpu


def hugging_face(run):
    import transformers

    class EndRound(transformers.TrainerCallback):
        def on_epoch_end(self, *args, **kwargs):
            run.end_round()

    transformers.logging.set_verbosity_error()
    width, layers, batch = run.size((256, 4, 16), (32, 1, 2))
    sizes = {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
    }
    model = run.wrap("model", transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=2048, **sizes)))
    # Few tokens occur, so the loss falls quickly, and would show a wrong gradient.
    ids = torch.randint(1, 64, (16 * batch, 64))
    masks = (torch.arange(64) < torch.randint(16, 64, (len(ids), 1))).long()
    data = [
        {"input_ids": x * mask, "attention_mask": mask, "labels": x.masked_fill(mask == 0, -100)}
        for x, mask in zip(ids, masks, strict=True)
    ]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=2,
            num_train_epochs=run.rounds,
            learning_rate=run.size(1e-4, 1e-3),
            bf16=True,
            use_cpu=run.device == "cpu",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[EndRound()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.training_step = run.wrap("trainer.training_step", trainer.training_step)
        return torch.tensor(trainer.train().training_loss)


def lightning_module(run):
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    (width, layers), losses = run.size((128, 4), (16, 1)), []

    class Tagger(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
            self.net = nn.Sequential(nn.Embedding(64, width), nn.TransformerEncoder(layer, layers), nn.Linear(width, 8))

        def training_step(self, batch, batch_idx):
            logits, tags = self.net(batch[0]).flatten(0, 1), batch[1].flatten()
            loss = nn.functional.cross_entropy(logits, tags)
            self.log("loss", loss, on_epoch=True)
            self.log("accuracy", (logits.argmax(1) == tags).float().mean())
            return loss

        def on_train_epoch_end(self):
            losses.append(self.trainer.callback_metrics["loss_epoch"].cpu())
            run.end_round()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), run.size(1e-4, 1e-3))

    model, ids = Tagger(), torch.randint(64, (24 * 16, 32))
    model.training_step = run.wrap("model.training_step", model.training_step)
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(accelerator=run.device, devices=1, max_epochs=run.rounds, **quiet)
    trainer.fit(model, torch.utils.data.DataLoader(torch.utils.data.TensorDataset(ids, ids % 8), batch_size=16))
    return torch.stack(losses)


def metric_collection(run):
    import torchmetrics

    task = {"task": "multiclass", "num_classes": 10, "average": "macro"}
    kinds = torchmetrics.Accuracy, torchmetrics.Precision, torchmetrics.Recall, torchmetrics.F1Score
    metrics = run.wrap("metrics", torchmetrics.MetricCollection([kind(**task) for kind in kinds]).to(run.device))
    batches, results = run.size(40, 8), []
    for _ in range(run.rounds):
        logits = torch.randn(batches, 256, 10, device=run.device)
        for x, labels in zip(logits, (logits + torch.randn_like(logits)).argmax(2), strict=True):
            latest = metrics(x, labels)
        results += [*latest.values(), *metrics.compute().values()]
        metrics.reset()
        run.end_round()
    return torch.stack(results)


def stable_diffusion(run):
    import diffusers

    diffusers.logging.set_verbosity_error()
    width, size = run.size((64, 32), (8, 8))
    unet = diffusers.UNet2DConditionModel(
        sample_size=size,
        block_out_channels=(width, 2 * width),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=run.size(2, 1),
        norm_num_groups=8,
        cross_attention_dim=width,
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(width,), norm_num_groups=8)
    scheduler = diffusers.PNDMScheduler(skip_prk_steps=True, steps_offset=1)
    pipe = diffusers.StableDiffusionPipeline(
        vae.eval(), None, None, unet.eval(), scheduler, None, None, requires_safety_checker=False
    ).to(run.device)
    pipe.set_progress_bar_config(disable=True)
    pipe.unet = run.wrap("pipe.unet", pipe.unet)
    images = []
    for _ in range(run.rounds):
        prompt, negative = torch.randn(2, 1, 77, width, device=run.device)
        options = {"num_inference_steps": run.size(20, 4), "output_type": "pt"}
        images.append(pipe(prompt_embeds=prompt, negative_prompt_embeds=negative, **options).images)
        run.end_round()
    return torch.cat(images)


def ppo(run):
    import stable_baselines3

    steps = run.size(128, 32)
    model = stable_baselines3.PPO(
        "MlpPolicy", "CartPole-v1", n_steps=steps, batch_size=steps // 2, seed=0, device=run.device
    )
    model.policy = run.wrap("model.policy", model.policy)
    model.policy.evaluate_actions = run.wrap("model.policy.evaluate_actions", model.policy.evaluate_actions)
    values = []
    for _ in range(run.rounds):
        model.learn(steps, reset_num_timesteps=False)
        values.append(torch.tensor(model.rollout_buffer.values))
        run.end_round()
    return torch.cat(values)


@dataclass(frozen=True)
class Case:
    run: Callable[[Run], torch.Tensor]
    round: str
    lines: tuple[str, ...]
    tolerance: float


CASES = {
    "trainer": Case(hugging_face, "an epoch", ("model", "trainer.training_step"), 1e-2),
    "lightning": Case(lightning_module, "an epoch", ("model.training_step",), 2e-3),
    "torchmetrics": Case(metric_collection, "an epoch", ("metrics",), 1e-6),
    "diffusers": Case(stable_diffusion, "an image", ("pipe.unet",), 2e-2),
    "ppo": Case(ppo, "an iteration", ("model.policy", "model.policy and model.policy.evaluate_actions"), 2e-3),
}
