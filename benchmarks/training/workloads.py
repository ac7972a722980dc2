"""Three small models in fp32, each as a module that returns its loss, with a maker of inputs."""

from functools import partial

import torch
from torch import nn


class Loss(nn.Module):
    def __init__(self, model, loss_of):
        super().__init__()
        self.model, self.loss_of = model, loss_of

    def forward(self, x):
        return self.loss_of(self.model, x)


def train_mlp(device):
    def mlp():
        return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1))

    model = Loss(nn.ModuleList([mlp(), mlp(), mlp()]), lambda nets, x: sum(net(x).square().mean() for net in nets))
    return model.to(device), partial(torch.randn, 256, 64, device=device)


def train_bert(device):
    from transformers import BertConfig, BertModel

    config = BertConfig(
        hidden_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        intermediate_size=1024,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    encoder = BertModel(config, add_pooling_layer=False)
    model = Loss(encoder, lambda encoder, ids: encoder(ids).last_hidden_state[..., 0].square().mean())
    return model.to(device), partial(torch.randint, 0, 30000, (8, 64), device=device)


def train_resnet18(device):
    from torchvision import models

    model = Loss(models.resnet18(num_classes=10), lambda net, x: net(x).square().mean())
    return model.to(device), partial(torch.randn, 32, 3, 32, 32, device=device)


WORKLOADS = {build.__name__: build for build in (train_mlp, train_bert, train_resnet18)}


class Trainer:
    """A model and its AdamW. `forward` can be replaced by a graphed one."""

    def __init__(self, workload, device):
        torch.manual_seed(0)
        self.model, self.make_input = WORKLOADS[workload](device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True, capturable=device == "cuda")

    def stepper(self, forward):
        optimizer = self.optimizer

        def step(x):
            optimizer.zero_grad()
            loss = forward(x)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step
