"""Small networks, trained side by side as one batched product. Only this file uses PyTorch."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from opegym_core.arrays import Array, ratio
from opegym_core.errors import OpegymError
from opegym_core.progress import progress
from opegym_evaluators.nuisance.simulator.training import Examples, Hyperparameters

_PEAK_RATE = 6e-3
_LOG_VARIANCES = (-14.0, 3.0)  # Of standardised outputs.
# Plain likelihood neglects whatever it finds hard to predict (Seitzer and others, 2022).
_VARIANCE_POWER = 0.25
_REVIEWS, _REVIEWED_ROWS = 20, 2048
_ROWS_AT_ONCE = 16_384


class Prediction(NamedTuple):
    """A Gaussian for each number, and the log-probabilities of each label's values."""

    mean: Array
    deviation: Array
    log_chances: list[Array]


class _Batch(NamedTuple):
    """Each has the axes (member, row, column)."""

    inputs: Tensor
    numbers: Tensor
    labels: Tensor
    weight: Tensor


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
        inputs, outputs = examples.inputs.shape[1], 2 * len(self._centre) + sum(self._counts)
        sizes = list(itertools.pairwise([inputs, *settings.hidden, outputs]))
        self._weights = [
            self._tensor(rng.normal(0, rows**-0.5, (settings.members, rows, columns)))
            for rows, columns in sizes
        ]
        self._weights[-1] *= 0.1
        self._biases = [self._tensor(np.zeros((settings.members, 1, size))) for _, size in sizes]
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
        mean, log_variance, log_chances = self._heads(outputs.flatten(end_dim=1))
        return Prediction(
            self._centre + self._scale * mean.cpu().numpy(),
            self._scale * np.exp(log_variance.cpu().numpy() / 2),
            [each.cpu().numpy() for each in log_chances],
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

    def _heads(self, outputs: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        sizes = [len(self._centre), len(self._centre), *self._counts]
        mean, spread, *scores = torch.split(outputs, sizes, dim=-1)
        least, most = _LOG_VARIANCES
        log_variance = least + functional.softplus(
            most - functional.softplus(most - spread) - least
        )
        return mean, log_variance, [score.log_softmax(dim=-1) for score in scores]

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
            return _Batch(*(column[rows] for column in whole))

        parameters = [*self._weights, *self._biases, self._shortcut]
        best = [each.clone() for each in parameters]
        optimiser = torch.optim.Adam([each.requires_grad_() for each in parameters], fused=True)
        updates = settings.updates // _REVIEWS
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimiser, _PEAK_RATE, updates * _REVIEWS, pct_start=0.15, cycle_momentum=False
        )
        reviewed = batch(draw(held_out, (_REVIEWED_ROWS,)))
        least_errors = torch.full((settings.members,), math.inf, device=self._device)
        for round_ in progress(draw(~held_out, (_REVIEWS, updates, settings.batch)), settings.task):
            for rows in round_:
                optimiser.zero_grad()
                self._loss(batch(rows)).backward()  # type: ignore[no-untyped-call]
                torch.nn.utils.clip_grad_norm_(parameters, 2.0 * settings.members, foreach=True)
                optimiser.step()
                schedule.step()
            with torch.no_grad():
                errors = self._errors(reviewed)
                better, least_errors = errors < least_errors, torch.fmin(errors, least_errors)
                for kept, current in zip(best, parameters, strict=True):
                    kept[better] = current[better]
        for kept, current in zip(best, parameters, strict=True):
            current.requires_grad_(False).copy_(kept).grad = None

    def _loss(self, batch: _Batch) -> Tensor:
        mean, log_variance, log_chances = self._heads(self._outputs(batch.inputs))
        gaussian = (mean - batch.numbers).square() * torch.exp(-log_variance) + log_variance
        gaussian = gaussian * torch.exp(_VARIANCE_POWER * log_variance.detach()) / 2
        losses = torch.cat([gaussian, *_cross_entropies(log_chances, batch.labels)], dim=-1)
        return (losses * batch.weight).mean(dim=1).sum()

    def _errors(self, batch: _Batch) -> Tensor:
        """Return each member's error, on a log scale so that every output counts alike.

        The variances are left out: a few outliers would otherwise favour a member that knows little.
        """
        mean, _, log_chances = self._heads(self._outputs(batch.inputs))
        squares = (mean - batch.numbers).square()
        errors = torch.cat([squares, *_cross_entropies(log_chances, batch.labels)], dim=-1)
        return torch.log((errors * batch.weight).mean(dim=1) + 1e-7).sum(dim=-1)


def _cross_entropies(log_chances: list[Tensor], labels: Tensor) -> list[Tensor]:
    """Return minus the log-probability of each label."""
    return [-chances.gather(-1, labels[..., [i]]) for i, chances in enumerate(log_chances)]


def _usable(device: str) -> torch.device:
    try:
        return torch.zeros(1, device=device).cpu().to(device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise OpegymError(f"PyTorch cannot use the device {device!r} here: {cause}") from error
