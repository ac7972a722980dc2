"""The names that a page's snippets leave to the reader, and what the reader would do next.

A setup is named after its page. It fills the page's namespace before the first block, and resumes after the last.
"""

import types

import pytest
import torch
from torch import nn

import graphreplay as gr

CALLS = 8


class Masked(nn.Linear):
    def forward(self, x, mask=None):
        y = super().forward(x).tanh()
        return y if mask is None else y * mask


def api(page, device):
    page.model = Masked(8, 8, device=device)
    page.x, page.m, page.batch = (torch.randn(rows, 8, device=device) for rows in (2, 2, 16))
    page.step = lambda x: x.sin() + 1
    yield
    torch.testing.assert_close(page.y, page.model(page.batch[:4]))


def control_flow(page, device):
    page.model = nn.Linear(8, 8, device=device).requires_grad_(False)
    yield
    x, index = torch.randn(4, 8, device=device), torch.tensor(1, device=device)
    for _ in range(CALLS):
        for function, arguments in ((page.step, (x,)), (page.shrink, (x, index))):
            torch.testing.assert_close(function(*arguments), function.__wrapped__(*arguments))
        page.evaluate(x)
    assert len(page.history) == CALLS


def language_model(page, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, initializer_range=0.2, eos_token_id=None, **sizes)
    page.model = transformers.LlamaForCausalLM(config).to(device).eval()
    page.inputs = {"input_ids": torch.randint(64, (1, 5), device=device)}


def generate(page, device):
    language_model(page, device)
    yield
    assert torch.equal(page.tokens, page.model.generate(**page.inputs, max_new_tokens=32))


def guarantees(page, device):
    mode = [0]
    page.extension, page.step = types.SimpleNamespace(current_mode=lambda: mode[0]), lambda x: x.sin() + 1
    yield
    for mode[0] in [0, 1] * CALLS:
        page.fast(torch.ones(4, device=device))
    assert gr.report(page.fast).captures == 2


def host_values(page, device):
    page.types, page.model = types, nn.Linear(8, 8, device=device).requires_grad_(False)
    yield
    for _ in range(CALLS):
        x = torch.randn(4, 8)
        torch.testing.assert_close(torch.from_numpy(page.evaluate(x.numpy())), page.model(x.to(device)).cpu())
    assert len(page.books.history) == CALLS
    assert gr.report(page.evaluate).replays


def manual(page, device):
    model = page.model = nn.Linear(64, 8, device=device).requires_grad_(False)
    page.x, page.new_values, *page.batches = (torch.randn(8, 64, device=device) for _ in range(6))
    page.step = lambda batch: model(batch).square().mean()
    yield
    page.stream.synchronize()
    assert page.graph.updates
    torch.testing.assert_close(page.y, model(page.new_values))
    torch.testing.assert_close(page.loss, page.step(page.batches[-1]))


def readme(page, device):
    language_model(page, device)
    yield
    assert torch.equal(page.tokens, page.model.generate(**page.inputs, max_new_tokens=64))
    assert gr.report(page.fast).replays


def recipes(page, device):
    modules = ("transformers", "lightning", "diffusers", "accelerate", "torchmetrics", "stable_baselines3")
    modules += ("sentence_transformers",)
    transformers, lightning, diffusers, *_ = map(pytest.importorskip, modules)

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(8, 1)

        def training_step(self, batch, batch_idx):
            self.log("loss", loss := self.net(batch).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    page.bert = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=32, **sizes))
    page.training_arguments = transformers.TrainingArguments("out", use_cpu=device == "cpu", report_to=[])
    page.dataset = [{"input_ids": torch.randint(32, (8,)), "labels": i % 2} for i in range(24)]
    page.module, page.loader = Regression(), torch.utils.data.DataLoader(torch.randn(48, 8), batch_size=4)
    page.predictions = [(torch.randn(8, 4, device=device), torch.randint(4, (8,), device=device)) for _ in range(CALLS)]
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (8,)}
    unet = diffusers.UNet2DModel(sample_size=8, norm_num_groups=4, layers_per_block=1, **blocks)
    page.diffusion = diffusers.DDPMPipeline(unet.eval(), diffusers.DDPMScheduler()).to(device)
    language_model(page, device)
    yield


def rehearsal(page, device):
    page.step, page.batches = nn.Linear(8, 8).requires_grad_(False), torch.randn(CALLS, 4, 8).unbind()
    yield


def serving(page, device):
    embedding = nn.Embedding(10, 4, device=device)
    page.encode, page.pad_id = lambda ids, mask: embedding(ids) * mask[..., None], 0
    page.ids, page.other_ids = (torch.randint(10, shape, device=device) for shape in ((2, 20), (5, 40)))
    page.mask, page.other_mask = page.ids > 0, page.other_ids > 0
    yield
    assert gr.report(page.fast).captures == 6
    torch.testing.assert_close(page.y, page.encode(page.other_ids, page.other_mask))


def training(page, device):
    page.model, page.steps = nn.Linear(8, 3, device=device), CALLS
    page.batches = [(torch.randn(4, 8, device=device), torch.randint(3, (4,), device=device)) for _ in range(CALLS)]
    yield


SETUPS = {
    setup.__name__: setup
    for setup in (
        api,
        control_flow,
        generate,
        guarantees,
        host_values,
        manual,
        readme,
        recipes,
        rehearsal,
        serving,
        training,
    )
}
