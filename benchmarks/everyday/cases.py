"""The workloads. Each has peers that take the same inputs, and that give a tensor to compare."""

import io
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import graphreplay as gr
from benchmarks.peers import start_by_hand
from benchmarks.training.workloads import Trainer

BEST_SCORES = 10


class Peer(NamedTuple):
    call: Callable
    result_of: Callable
    """What is compared, from a call's result."""
    model: nn.Module | None = None
    """If it is trained: eager's takes its weights before a comparison."""


class Case(NamedTuple):
    peers: dict[str, Peer]
    """With "eager" and "graphreplay"."""
    make_input: Callable
    target: tuple[str, float]
    """The least speed-up over a peer."""
    counter: str = "replays"
    """The count in the report that each call must raise."""


def by_hand(function, example):
    """Copies its argument in, and its result out. Without a GPU it is eager."""
    if not example.is_cuda:
        return function
    call = start_by_hand(function, [example] * 3, None).call
    call.function = function  # The graph holds only the addresses of its optimizer's state.
    return call


def bookkeeping_step(device, graphed):
    """`train_bert` with a counter, a history, `loss.item()` and a batch on the CPU."""

    def with_books(trainer, wrap):
        train, books = trainer.stepper(trainer.model), SimpleNamespace(step=0, total=0.0, history=[])

        def step(ids):
            loss = train(ids.to(device)).item()
            books.step += 1
            books.total += loss
            books.history.append(loss)
            return loss

        return wrap(step)

    def cleaned_up(trainer, wrap):
        train = wrap(trainer.stepper(trainer.model))
        return lambda ids: train(ids.to(device)).item()

    def peer(make, wrap):
        trainer = Trainer("train_bert", device)
        return Peer(make(trainer, wrap), torch.tensor, trainer.model)

    def make_input():
        # A loss tells batches apart only if they differ in more than noise.
        return torch.randint(0, 30000, (1,)).expand(8, 64).contiguous()

    peers = {
        "eager": peer(with_books, lambda step: step),
        "by hand": peer(cleaned_up, lambda step: by_hand(step, make_input().to(device))),
        "clean step": peer(cleaned_up, graphed),
        "graphreplay": peer(with_books, graphed),
    }
    return Case(peers, make_input, ("clean step", 1 / 1.15))


def ppo_update(device, graphed):
    """The columns of a batch are 8 observations, the action, its log-probability, the advantage and the return."""

    def network(outputs):
        return nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))

    def peer(wrap, validates):
        torch.manual_seed(0)
        actor, critic = agent = nn.ModuleList([network(4), network(1)]).to(device)
        optimizer = gr.capturable(torch.optim.Adam(agent.parameters(), 3e-4, eps=1e-5))

        def update(batch):
            observation, (action, old, advantage, target) = batch[:, :8], batch[:, 8:].unbind(1)
            policy = torch.distributions.Categorical(logits=actor(observation), validate_args=validates)
            ratio = (policy.log_prob(action.long()) - old).exp()
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            surrogate = torch.max(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2)).mean()
            error = (critic(observation).squeeze(1) - target).square().mean()
            loss = surrogate - 0.01 * policy.entropy().mean() + 0.25 * error
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
            return loss.detach()

        return Peer(wrap(update), torch.clone, agent)

    def make_input():
        batch = torch.randn(256, 12, device=device) * (0.5 + torch.rand(()).item())
        batch[:, 8], batch[:, 9] = torch.randint(4, (256,), device=device), -1.4
        return batch

    # True is the default, unless torch.compile has been imported.
    peers = {
        "eager": peer(lambda update: update, True),
        "by hand": peer(lambda update: by_hand(update, make_input()), False),
        "graphreplay": peer(graphed, True),
    }
    return Case(peers, make_input, ("eager", 4.0))


def numpy_policy(device, graphed):
    layers = nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 8)
    model = nn.Sequential(*layers).to(device).requires_grad_(False)

    def act(observation):
        return model(torch.as_tensor(observation, device=device)).cpu().numpy()

    def make_input():
        return np.random.randn(16, 64).astype(np.float32)

    calls = {"eager": act, "by hand": numpy_by_hand(model) if device == "cuda" else act, "graphreplay": graphed(act)}
    return Case({name: Peer(call, torch.from_numpy) for name, call in calls.items()}, make_input, ("by hand", 1.0))


def numpy_by_hand(model):
    """The array goes straight into the graph's input, and the result comes straight from its output."""
    model(static_input := torch.zeros(16, 64, device="cuda"))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        static_output = model(static_input)

    def act(observation):
        static_input.copy_(torch.from_numpy(observation), non_blocking=True)
        graph.replay()
        return static_output.cpu().numpy()

    return act


def printing_step(device, graphed):
    def peer(wrap, wrap_training=lambda train: train):
        trainer, log = Trainer("train_bert", device), io.StringIO()
        train = wrap_training(trainer.stepper(trainer.model))

        def step(ids):
            print(f"loss {train(ids).item():.4f}", file=log)

        # This gradient has passed through every layer in both directions, and its rows are those of the input.
        weight = trainer.model.model.get_input_embeddings().weight
        return Peer(wrap(step), lambda _: weight.grad.clone(), trainer.model)

    make_input = Trainer("train_bert", device).make_input
    peers = {
        "eager": peer(lambda step: step),
        "by hand": peer(lambda step: step, lambda train: by_hand(train, make_input())),
        "graphreplay": peer(graphed),
    }
    return Case(peers, make_input, ("eager", 3.0), "partial_calls")


def detector(device, graphed):
    """It has no peer by hand, since the shapes in its last steps depend on the image."""
    import torchvision

    if not torchvision.extension._has_ops():
        print("This torchvision has no compiled ops, so the detector only sorts its boxes, and suppresses none.")
        torchvision.ops.boxes.nms = lambda boxes, scores, threshold: scores.argsort(descending=True)
    size = 320 if device == "cuda" else 64
    options = {"num_classes": 11, "min_size": size, "max_size": size}
    model = torchvision.models.detection.retinanet_resnet50_fpn(weights=None, weights_backbone=None, **options)
    model.to(device).eval().requires_grad_(False)
    model.head.classification_head.cls_logits.weight *= 50  # Untrained, it scores every box alike, and keeps none.

    def make_input(images=1):
        return list(torch.rand(images, 3, size, size, device=device))

    # With their initial statistics, the norms let activations grow until every score is 1.
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.momentum = 1.0
    model.backbone.train()(model.transform(make_input(8))[0].tensors)
    calls = {"eager": model.eval(), "graphreplay": graphed(model)}
    # Which of two boxes with nearly equal scores comes first is a matter of rounding.
    peers = {name: Peer(call, lambda result: result[0]["scores"][:BEST_SCORES]) for name, call in calls.items()}
    return Case(peers, make_input, ("eager", 1.5), "partial_calls")


CASES = {each.__name__: each for each in (bookkeeping_step, ppo_update, numpy_policy, printing_step, detector)}
