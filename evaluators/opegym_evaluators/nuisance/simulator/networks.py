"""Small networks, trained side by side as one batched product. Only this file uses PyTorch."""

import itertools
import math
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from opegym_core.arrays import Array, ratio
from opegym_core.errors import OpegymError
from opegym_core.progress import progress
from opegym_evaluators.nuisance.simulator.training import Examples, Hyperparameters

_PEAK_RATE, _WARM_UP = 2e-2, 0.05
_UPDATES_A_PRODUCT, _UPDATES_A_TURN, _WIDEST_TURNED = 3, 40, 256
_LOG_VARIANCES = (-14.0, 3.0)  # Of standardised outputs.
# Plain likelihood neglects whatever it finds hard to predict (Seitzer and others, 2022).
_VARIANCE_POWER = 0.25
_SHARES_WEIGHT = 0.3  # That power damps the Gaussians' losses by about as much.
_UPDATES_A_REVIEW, _REVIEWED_ROWS = 40, 2048
_ROWS_AT_ONCE = 16_384


class Prediction(NamedTuple):
    """A mixture, by (row, component). Each has Gaussian numbers, and labels' log-probabilities."""

    log_shares: Array
    mean: Array
    deviation: Array
    log_chances: list[Array]


class _Batch(NamedTuple):
    """The `inputs` are by (member, row, column), and the rest by (member, 1, column, row)."""

    inputs: Tensor
    numbers: Tensor
    labels: Tensor
    weight: Tensor


class _Soap:
    """Adam along the principal axes of one layer's gradients (Vyas and others, 2024).

    Small networks on smooth dynamics need several times fewer updates so. The layer's `parts` are
    by (member, input, output), and count as one matrix.
    """

    def __init__(self, *parts: Tensor) -> None:
        self._parts, self._updates = parts, 0
        self._mean = torch.zeros_like(torch.cat(parts, dim=1))
        self._square = torch.zeros_like(self._mean)
        #: By dimension, 1 for inputs and 2 for outputs. A wide one keeps its own axes.
        self._products: dict[int, Tensor] = {}
        self._axes: dict[int, Tensor] = {}

    @torch.no_grad()
    def step(self, rate: float) -> None:
        gradient = torch.cat([cast(Tensor, part.grad) for part in self._parts], dim=1)
        if self._updates % _UPDATES_A_PRODUCT == 0:
            for side, each in ((1, gradient), (2, gradient.mT)):
                if each.shape[1] <= _WIDEST_TURNED:
                    self._products[side] = 0.9 * self._products.get(side, 0) + each @ each.mT
        self._updates += 1
        if self._updates in (4, 12) or self._updates % _UPDATES_A_TURN == 0:
            self._turn()
        turned = _along(gradient, self._axes)
        self._mean.lerp_(turned, max(0.1, 1 / self._updates))
        self._square.lerp_(turned.square(), max(0.02, 1 / self._updates))
        change = self._mean * self._square.add(1e-16).rsqrt_()
        change = _along(change, {side: axes.mT for side, axes in self._axes.items()})
        by_part = torch.split(change, [part.shape[1] for part in self._parts], dim=1)
        for part, own in zip(self._parts, by_part, strict=True):
            part.sub_(own, alpha=rate)
            part.grad = None

    def _turn(self) -> None:
        """Find the axes again, and restate Adam's moments along them."""
        axes = {}
        for side, products in self._products.items():
            # Single precision fails to converge where a unit has no gradient.
            axes[side] = torch.linalg.eigh(products.cpu().double())[1].to(products)
        turns = {side: self._axes[side].mT @ x for side, x in axes.items()} if self._axes else axes
        self._mean, self._axes = _along(self._mean, turns), axes
        self._square = _along(self._square, {side: x.square() for side, x in turns.items()})


def _along(matrices: Tensor, axes: dict[int, Tensor]) -> Tensor:
    matrices = torch.bmm(axes[1].mT, matrices) if 1 in axes else matrices
    return torch.bmm(matrices, axes[2]) if 2 in axes else matrices


class Ensemble:
    """Member m learns from every fold but m, and keeps the weights that predict fold m best."""

    def __init__(
        self, examples: Examples, settings: Hyperparameters, rng: np.random.Generator, device: str
    ) -> None:
        self._device, self._counts = _usable(device), examples.counts
        unknown = examples.weight[:, : examples.numbers.shape[1]] == 0
        numbers = np.ma.masked_where(
            np.broadcast_to(unknown, examples.numbers.shape), examples.numbers
        )
        self._centre = np.ma.filled(numbers.mean(axis=0), 0.0)
        self._scale = np.ma.filled(numbers.std(axis=0), 0.0)
        self._sizes = [1, len(self._centre), len(self._centre), *self._counts]
        inputs, outputs = examples.inputs.shape[1], settings.components * sum(self._sizes)
        # Later components are offsets from the first, so that what they share is learned once.
        self._offsets = self._tensor(np.ones((settings.components, sum(self._sizes), 1)))
        self._offsets[0] = 0
        if settings.components > 1:  # The first number's mean and variance.
            self._offsets[:, [1, 1 + len(self._centre)]] = 0
        sizes = list(itertools.pairwise([inputs, *settings.hidden, outputs]))
        self._weights = [
            self._tensor(rng.normal(0, rows**-0.5, (settings.members, rows, columns)))
            for rows, columns in sizes
        ]
        self._weights[-1] *= 0.1
        self._biases = [self._tensor(np.zeros((settings.members, 1, size))) for _, size in sizes]
        # Components that began alike would stay alike, so each starts narrower than the last.
        starts = self._biases[-1].view(settings.members, settings.components, -1)
        starts[..., 1 + len(self._centre) : 1 + 2 * len(self._centre)] -= self._tensor(
            np.arange(settings.components)[:, None]
        )
        # A linear path beside the layers, since much of most dynamics is linear.
        self._shortcut = self._tensor(np.zeros((settings.members, inputs, outputs)))
        with torch.enable_grad():
            self._train(examples, settings, rng)

    def predict(self, member: int | None, inputs: Array) -> Prediction:
        """Return one member's prediction. With None, the members share out the rows in equal runs."""
        members = slice(None) if member is None else slice(member, member + 1)
        shared_out = self._tensor(inputs).view(len(self._shortcut[members]), -1, inputs.shape[1])
        blocks = torch.split(shared_out, _ROWS_AT_ONCE, dim=1)
        outputs = torch.cat([self._outputs(block, members) for block in blocks], dim=1)
        log_shares, mean, log_variance, *log_chances = (
            head.permute(0, 3, 1, 2).flatten(end_dim=1).cpu().numpy()
            for head in self._heads(outputs)
        )
        deviation = self._scale * np.exp(log_variance / 2)
        return Prediction(
            log_shares[..., 0], self._centre + self._scale * mean, deviation, log_chances
        )

    def _tensor(self, values: Array) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self._device)

    def _outputs(self, inputs: Tensor, members: slice | None = None) -> Tensor:
        def own(parameter: Tensor) -> Tensor:  # Slicing would slow each update's gradient.
            return parameter if members is None else parameter[members]

        values = inputs
        for layer, (weight, bias) in enumerate(zip(self._weights, self._biases, strict=True)):
            values = functional.silu(values) if layer else values
            values = torch.baddbmm(own(bias), values, own(weight))
        return torch.baddbmm(values, inputs, own(self._shortcut))

    def _heads(self, outputs: Tensor) -> list[Tensor]:
        """Return the log-shares, means, log-variances and each label's log-probabilities.

        Their axes are (member, component, column, row), since a short last axis is slow.
        """
        outputs = torch.unflatten(outputs.mT.contiguous(), 1, self._offsets.shape[:2])
        outputs = torch.addcmul(outputs[:, :1], outputs, self._offsets)
        shares, mean, spread, *scores = torch.split(outputs, self._sizes, dim=2)
        least, most = _LOG_VARIANCES
        log_variance = least + functional.softplus(
            most - functional.softplus(most - spread) - least
        )
        return [shares.log_softmax(1), mean, log_variance, *(x.log_softmax(2) for x in scores)]

    def _train(
        self, examples: Examples, settings: Hyperparameters, rng: np.random.Generator
    ) -> None:
        emphasis, numbers = examples.emphasis, len(self._centre)
        learned = np.append(self._scale > 0, np.ones(len(self._counts)))  # Not a constant number.
        weight = examples.weight * learned * emphasis.mean() / emphasis[:, None]
        standardised = ratio(examples.numbers - self._centre, self._scale)
        whole = _Batch(
            self._tensor(examples.inputs),
            self._tensor(np.where(weight[:, :numbers] > 0, standardised, 0)),
            torch.tensor(np.maximum(examples.labels, 0), device=self._device),
            self._tensor(weight),
        )
        held_out = examples.fold == np.arange(settings.members)[:, None]

        def draw(allowed: Array, shape: tuple[int, ...]) -> Tensor:
            chances = allowed * emphasis + 1e-12  # A fold may be empty.
            rows = [rng.choice(len(row), shape, p=row / row.sum()) for row in chances]
            return torch.tensor(np.stack(rows, axis=-2), device=self._device)

        def batch(rows: Tensor) -> _Batch:
            inputs, *outputs = (column[rows] for column in whole)
            return _Batch(inputs, *(each.mT.contiguous()[:, None] for each in outputs))

        parameters = [*self._weights, *self._biases, self._shortcut]
        best = [each.clone() for each in parameters]
        *hidden, last = zip(self._weights, self._biases, strict=True)
        layers = [_Soap(*parts) for parts in (*hidden, (*last, self._shortcut))]
        for each in parameters:
            each.requires_grad_()
        rounds = (math.ceil(settings.updates / _UPDATES_A_REVIEW), _UPDATES_A_REVIEW)
        times = np.linspace(0, 1, math.prod(rounds) + 2)[1:-1]
        rates = iter(np.interp(times, [0, _WARM_UP, 1], [0, _PEAK_RATE, 0]).tolist())
        reviewed = batch(draw(held_out, (_REVIEWED_ROWS,)))
        least_errors = torch.full((settings.members,), math.inf, device=self._device)
        for round_ in progress(draw(~held_out, (*rounds, settings.batch)), settings.task):
            for rows, rate in zip(round_, rates, strict=False):
                self._loss(batch(rows)).backward()  # type: ignore[no-untyped-call]
                torch.nn.utils.clip_grad_norm_(parameters, 2.0 * settings.members, foreach=True)
                for layer in layers:
                    layer.step(rate)
            with torch.no_grad():
                errors = self._errors(reviewed)
                better, least_errors = errors < least_errors, torch.fmin(errors, least_errors)
                for kept, current in zip(best, parameters, strict=True):
                    kept[better] = current[better]
        for kept, current in zip(best, parameters, strict=True):
            current.requires_grad_(False).copy_(kept).grad = None

    def _misfits(self, batch: _Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return each output's loss and its error, and how far the posterior is from the shares.

        Components count by their posterior chances, as in a step of EM.
        """
        log_shares, mean, log_variance, *log_chances = self._heads(self._outputs(batch.inputs))
        squares = (mean - batch.numbers).square()
        gaussian = (squares * torch.exp(-log_variance) + log_variance) / 2
        labels = batch.labels.expand(-1, mean.shape[1], -1, -1)
        entropies = [-x.gather(2, labels[:, :, i : i + 1]) for i, x in enumerate(log_chances)]
        with torch.no_grad():
            known = torch.cat([gaussian, *entropies], dim=2) * batch.weight.sign()
            log_posterior = (log_shares - known.sum(2, keepdim=True)).log_softmax(1).clamp(min=-30)
            posterior = log_posterior.exp()
            weight, damping = posterior * batch.weight, torch.exp(_VARIANCE_POWER * log_variance)
            errors = torch.cat([squares, *entropies], dim=2) * weight
        divergence = posterior * (log_posterior - log_shares) * batch.weight[:, :, -1:]
        return torch.cat([gaussian * damping, *entropies], dim=2) * weight, errors, divergence

    def _loss(self, batch: _Batch) -> Tensor:
        losses, _, divergence = self._misfits(batch)
        return (losses.sum() + _SHARES_WEIGHT * divergence.sum()) / losses.shape[-1]

    def _errors(self, batch: _Batch) -> Tensor:
        """Return each member's error, on a log scale so that every output counts alike.

        The variances are left out: a few outliers would otherwise favour a member that knows little.
        """
        errors, divergence = (each.sum(dim=1).mean(dim=-1) for each in self._misfits(batch)[1:])
        return torch.log(errors + 1e-7).sum(dim=1) + 2 * divergence[:, 0]


def _usable(device: str) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=device).cpu().to(device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise OpegymError(f"PyTorch cannot use the device {device!r} here: {cause}") from error
