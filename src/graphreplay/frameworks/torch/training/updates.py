"""Each optimizer's update, with the rate, the momentum and the step counts as device tensors that the host never reads.

PyTorch's own steps take the momentum as a float, and several also read the counts or the rate. Its `capturable` RAdam
works in float32, which is too coarse to tell when to start rectifying. Here such numbers are computed in float64.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import optim

from graphreplay.frameworks.torch import private, private_training


class Tensors(list[torch.Tensor]):
    """Its methods are PyTorch's foreach ops. A tensor operand holds one number for all items, or one for each."""

    def __getattr__(self, name: str) -> Callable[..., "Tensors"]:
        return functools.partial(self._apply, private.op_for_lists(name))

    def _apply(self, op: Callable[..., Any], *operands: Any, **options: Any) -> "Tensors":
        results = op(self, *map(self._operand, operands), **options)
        return self if op.__name__.endswith("_") else Tensors(results)

    def _operand(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        value = value.to(torch.promote_types(self[0].dtype, torch.float32))
        return value.unbind() if value.dim() else value

    def numbers(self) -> torch.Tensor:
        return torch.stack(self).double()


@dataclass
class Batch:
    """Parameters of one group and one dtype. Gradients are the user's, and are never written."""

    weights: Tensors
    gradients: Tensors
    states: list[dict[str, Any]]
    options: dict[str, Any]
    rate: torch.Tensor
    momentum: Any  # a tensor, if the optimizer has a momentum or a first beta

    def state(self, name: str) -> Tensors:
        return Tensors(each[name] for each in self.states)

    def count(self) -> torch.Tensor:
        """Count this step, and return each parameter's count."""
        return self.state("step").add_(1).numbers()

    def decay(self, is_decoupled: bool = False) -> Tensors:
        """Apply the weight decay, and return the gradients to descend along."""
        gradients = self.gradients.neg() if self.options.get("maximize") else self.gradients
        if not (decay := self.options.get("weight_decay")):
            return gradients
        if is_decoupled or self.options.get("decoupled_weight_decay"):
            self.weights.mul_(1 - self.rate * decay)
            return gradients
        return gradients.add(self.weights, alpha=decay)

    def mean(self, gradients: Tensors) -> Tensors:
        # The foreach lerp would read a tensor weight on the host.
        means = self.state("exp_avg")
        return means.add_(gradients.sub(means).mul_(1 - self.momentum))

    def mean_square(self, name: str, values: Tensors, kept: float) -> Tensors:
        return self.state(name).mul_(kept).addcmul_(values, values, value=1 - kept)


def _sgd(batch: Batch) -> None:
    direction = gradients = batch.decay()
    if batch.options["momentum"]:
        old = [index for index, state in enumerate(batch.states) if state.get("momentum_buffer") is not None]
        if old:
            buffers = Tensors(batch.states[index]["momentum_buffer"] for index in old).mul_(batch.momentum)
            buffers.add_([gradients[index] for index in old], alpha=1 - batch.options["dampening"])
        for state, gradient in zip(batch.states, gradients, strict=True):
            if state.get("momentum_buffer") is None:
                state["momentum_buffer"] = gradient.clone()
        direction = batch.state("momentum_buffer")
        if batch.options["nesterov"]:
            direction = direction.mul(batch.momentum).add_(gradients)
    batch.weights.sub_(direction.mul(batch.rate))


def _rmsprop(batch: Batch) -> None:
    batch.state("step").add_(1)
    gradients, kept = batch.decay(), batch.options["alpha"]
    variances = batch.mean_square("square_avg", gradients, kept)
    if batch.options["centered"]:
        means = batch.state("grad_avg").lerp_(gradients, 1 - kept)
        variances = variances.addcmul(means, means, value=-1)
    direction = gradients.div(variances.sqrt().add_(batch.options["eps"]))
    if batch.options["momentum"] > 0:
        direction = batch.state("momentum_buffer").mul_(batch.momentum).add_(direction)
    batch.weights.sub_(direction.mul(batch.rate))


def _adam(batch: Batch) -> None:
    count, gradients, beta2 = batch.count(), batch.decay(), batch.options["betas"][1]
    means, squares = batch.mean(gradients), batch.mean_square("exp_avg_sq", gradients, beta2)
    if batch.options["amsgrad"]:
        squares = batch.state("max_exp_avg_sq").maximum_(squares)
    spreads = squares.sqrt().div_((1 - beta2**count).sqrt()).add_(batch.options["eps"])
    batch.weights.sub_(means.div(spreads).mul_(batch.rate / (1 - batch.momentum**count)))


def _nadam(batch: Batch) -> None:
    count, gradients, beta2 = batch.count(), batch.decay(), batch.options["betas"][1]
    means, squares = batch.mean(gradients), batch.mean_square("exp_avg_sq", gradients, beta2)
    now, then = (batch.momentum * (1 - 0.96 ** (t * batch.options["momentum_decay"]) / 2) for t in (count, count + 1))
    product = batch.state("mu_product").mul_(now).numbers()
    direction = gradients.mul((1 - now) / (1 - product)).add_(means.mul(then / (1 - product * then)))
    spreads = squares.sqrt().div_((1 - beta2**count).sqrt()).add_(batch.options["eps"])
    batch.weights.sub_(direction.div_(spreads).mul_(batch.rate))


def _radam(batch: Batch) -> None:
    count, gradients, beta2 = batch.count(), batch.decay(), batch.options["betas"][1]
    means, squares = batch.mean(gradients), batch.mean_square("exp_avg_sq", gradients, beta2)
    faded, limit = beta2**count, 2 / (1 - beta2) - 1
    length = limit - 2 * count * faded / (1 - faded)
    rectifier = ((1 - faded) * (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)).sqrt()
    size, is_early = batch.rate / (1 - batch.momentum**count), length <= 5
    sizes = squares.sqrt().add_(batch.options["eps"]).reciprocal_().mul_((size * rectifier).masked_fill(is_early, 0))
    batch.weights.addcmul_(means, sizes.add_(size * is_early), value=-1)


def _adamax(batch: Batch) -> None:
    count, gradients = batch.count(), batch.decay()
    peaks = batch.state("exp_inf").mul_(batch.options["betas"][1]).maximum_(gradients.abs().add_(batch.options["eps"]))
    batch.weights.sub_(batch.mean(gradients).div(peaks).mul_(batch.rate / (1 - batch.momentum**count)))


def _adagrad(batch: Batch) -> None:
    count, gradients, fading = batch.count(), batch.decay(), batch.options["lr_decay"]
    spreads = batch.state("sum").addcmul_(gradients, gradients).sqrt().add_(batch.options["eps"])
    batch.weights.sub_(gradients.div(spreads).mul_(batch.rate / (1 + (count - 1) * fading) if fading else batch.rate))


def _adadelta(batch: Batch) -> None:
    batch.state("step").add_(1)
    gradients, kept, eps = batch.decay(), batch.options["rho"], batch.options["eps"]
    spreads = batch.mean_square("square_avg", gradients, kept).add(eps).sqrt_()
    moves = batch.state("acc_delta").add(eps).sqrt_().div_(spreads).mul_(gradients)
    batch.mean_square("acc_delta", moves, kept)
    batch.weights.sub_(moves.mul_(batch.rate))


def _asgd(batch: Batch) -> None:
    count, gradients, shrinkage = batch.count(), batch.decay(), batch.options["lambd"]
    sizes, shares, averages = batch.state("eta"), batch.state("mu"), batch.state("ax")
    batch.weights.addcmul_(gradients.add(batch.weights, alpha=shrinkage), sizes, value=-1)
    averages.addcmul_(batch.weights.sub(averages), shares)
    sizes.copy_(batch.rate / (1 + shrinkage * batch.rate * count) ** batch.options["alpha"])
    shares.copy_(1 / (count - batch.options["t0"]).clamp(min=1))


def _rprop(batch: Batch) -> None:
    batch.state("step").add_(1)
    shrink, grow = batch.options["etas"]
    for weight, gradient, state in zip(batch.weights, batch.decay(), batch.states, strict=True):
        agreement = gradient * state["prev"]
        has_turned = agreement < 0
        factor = torch.ones_like(weight).masked_fill(agreement > 0, grow).masked_fill(has_turned, shrink)
        state["step_size"].mul_(factor).clamp_(*batch.options["step_sizes"])
        state["prev"].copy_(gradient.masked_fill(has_turned, 0))
        weight.addcmul_(state["prev"].sign(), state["step_size"], value=-1)


def _adafactor(batch: Batch) -> None:
    count, dtype, (floor, least_scale) = batch.count(), batch.weights[0].dtype, batch.options["eps"]
    floor = torch.finfo(dtype).eps if floor is None else floor
    scales = torch.stack([_root_mean_square(each) for each in batch.weights]).clamp(min=least_scale)
    shares, directions = (count ** batch.options["beta2_decay"]).to(dtype), Tensors()
    for gradient, state, share in zip(batch.decay(is_decoupled=True), batch.states, shares.unbind(), strict=True):
        squares = gradient * gradient
        if gradient.dim() > 1:
            rows = state["row_var"].lerp_(squares.mean(-1, keepdim=True), share)
            columns = state["col_var"].lerp_(squares.mean(-2, keepdim=True), share)
            variance = rows * columns / rows.mean(-2, keepdim=True).clamp(min=floor)
        else:
            variance = state["variance"].lerp_(squares, share)
        directions.append(gradient * variance.clamp(min=floor * floor).rsqrt())
    excess = (torch.stack([_root_mean_square(each) for each in directions]).double() / batch.options["d"]).clamp(min=1)
    batch.weights.sub_(directions.mul_(scales * torch.minimum(count.rsqrt(), batch.rate) / excess))


def _root_mean_square(tensor: torch.Tensor) -> torch.Tensor:
    return torch.div(torch.linalg.vector_norm(tensor), tensor.numel() ** 0.5)


def _muon(batch: Batch) -> None:
    dtype = batch.weights[0].dtype
    kept, taken = batch.momentum.to(dtype), (1 - batch.momentum).to(dtype)
    for weight, gradient, state in zip(batch.weights, batch.decay(is_decoupled=True), batch.states, strict=True):
        mean = state["momentum_buffer"].lerp_(gradient, taken)
        direction = gradient.lerp(mean, kept) if batch.options["nesterov"] else mean
        direction, gain = private_training.orthogonalize_as_muon(direction, batch.options)
        weight.addcmul_(direction.to(dtype), batch.rate.to(dtype), value=-gain)


UPDATES: dict[Any, Callable[[Batch], None]] = {
    optim.SGD: _sgd,
    optim.RMSprop: _rmsprop,
    optim.Adam: _adam,  # AdamW is an Adam
    optim.NAdam: _nadam,
    optim.RAdam: _radam,
    optim.Adamax: _adamax,
    optim.Adagrad: _adagrad,
    optim.Adadelta: _adadelta,
    optim.ASGD: _asgd,
    optim.Rprop: _rprop,
    optim.Adafactor: _adafactor,
    optim.Muon: _muon,
}
