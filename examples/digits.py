"""Train a classifier on scikit-learn's digits, eagerly and with the whole step graphed, and compare the loss curves.

python examples/digits.py    # on the GPU if there is one, else on the rehearsal backend
"""

import time

import torch
from sklearn.datasets import load_digits
from torch import nn

import graphreplay as gr

STEPS, BATCH, TRAINING_IMAGES = 500, 64, 1500
DEVICE, BACKEND = ("cuda", "cuda") if torch.cuda.is_available() else ("cpu", "rehearsal")


def train(wrap):
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.data / 16, dtype=torch.float32, device=DEVICE)
    labels = torch.tensor(digits.target, device=DEVICE)
    hidden = nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 128), nn.ReLU()
    model = nn.Sequential(*hidden, nn.Linear(128, 10)).to(DEVICE)
    optimizer = gr.capturable(torch.optim.AdamW(model.parameters(), 3e-3))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    @wrap
    def step(x, y):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    losses, start = [], time.perf_counter()
    for batch in torch.randint(TRAINING_IMAGES, (STEPS, BATCH), device=DEVICE):
        losses.append(step(images[batch], labels[batch]))
        schedule.step()
    curve, seconds = torch.stack(losses).cpu(), time.perf_counter() - start
    with torch.no_grad():
        guesses = model.eval()(images[TRAINING_IMAGES:]).argmax(1)
    return step, curve, (guesses == labels[TRAINING_IMAGES:]).float().mean().item(), seconds


def main():
    _, plain_curve, _, plain_seconds = train(lambda step: step)
    step, curve, accuracy, seconds = train(gr.graphed(backend=BACKEND))
    report = gr.report(step)
    print(report)
    print(f"Loss {curve[0]:.3f} to {curve[-1]:.3f}; accuracy on held-out images {accuracy:.1%}.")
    if DEVICE == "cuda":
        print(f"{STEPS} steps took {plain_seconds:.2f} s plainly, and {seconds:.2f} s graphed, capture included.")
    if report.captures != 1 or report.eager_calls > 3:
        raise SystemExit("The step did not replay.")
    if not torch.equal(curve, plain_curve):
        raise SystemExit(f"The loss curves differ by up to {(curve - plain_curve).abs().max():.1e}.")
    print(f"All {STEPS} losses equal the plain ones exactly.")


if __name__ == "__main__":
    main()
