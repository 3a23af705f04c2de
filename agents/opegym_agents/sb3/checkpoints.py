"""The folder that `CheckpointCallback` writes: which files are one run, and what goes with each."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from opegym_agents.sb3 import scaling
from opegym_agents.sb3.frozen import freeze
from opegym_agents.sb3.loading import load_model
from opegym_core.errors import OpegymError, listing, unknown
from opegym_core.policies.base import BasePolicy

# A leading dot marks the copies of metadata that macOS leaves beside files.
_MODEL_FILE = re.compile(r"(?P<prefix>(?!\.).*)_(?P<step>[0-9]+)_steps\.zip")


class Checkpoint(NamedTuple):
    step: int
    prefix: str
    path: Path

    @property
    def statistics(self) -> Path:
        return self.path.with_name(f"{self.prefix}_vecnormalize_{self.step}_steps.pkl")


def load_run(
    folder: Path, *, deterministic: bool, prefix: str | None, normalize: Any, trust: bool
) -> dict[Checkpoint, BasePolicy]:
    """Return one run's policies in order of training step. `load_checkpoints` has the keywords."""
    run = _one_run(folder, prefix)
    lacking = [each.statistics.name for each in run if not each.statistics.exists()]
    if normalize is None and 0 < len(lacking) < len(run):
        raise OpegymError(
            f"Some checkpoints in {folder} have VecNormalize statistics, but it lacks "
            f"{listing(lacking, 3)}. Restore those, or pass normalize= with one file for all."
        )
    policies = {}
    for checkpoint in run:
        model = load_model(checkpoint.path, trust)
        statistics = _own_statistics(checkpoint, model) if normalize is None else normalize
        policies[checkpoint] = freeze(
            model, deterministic=deterministic, normalize=statistics, trust=trust
        )
    return policies


def _one_run(folder: Path, prefix: str | None) -> list[Checkpoint]:
    found = _checkpoints_in(folder)
    prefixes = sorted({checkpoint.prefix for checkpoint in found})
    if prefix is None and len(prefixes) > 1:
        raise OpegymError(
            f"{folder} holds the checkpoints of several runs, with the prefixes "
            f"{listing(prefixes)}. Choose one with prefix=, or --prefix on the command line."
        )
    if prefix is not None and prefix not in prefixes:
        raise unknown("checkpoint prefix", prefix, prefixes)
    return [checkpoint for checkpoint in found if prefix in (None, checkpoint.prefix)]


def _checkpoints_in(folder: Path) -> list[Checkpoint]:
    if folder.is_file():
        raise OpegymError(f"{folder} is a file, not a folder. from_sb3 loads one model.")
    try:
        names = [path.name for path in folder.iterdir()]
    except OSError as error:
        raise OpegymError(f"Cannot open the folder {folder}: {error.strerror}.") from error
    matches = filter(None, map(_MODEL_FILE.fullmatch, names))
    found = sorted(Checkpoint(int(m["step"]), m["prefix"], folder / m.string) for m in matches)
    if not found:
        holds = f"holds only {listing(sorted(names), 5)}" if names else "is empty"
        raise OpegymError(
            f"There are no checkpoints in {folder}, which {holds}. CheckpointCallback names them "
            "like rl_model_1000_steps.zip."
        )
    return found


def _own_statistics(checkpoint: Checkpoint, model: Any) -> Path | None:
    if checkpoint.statistics.exists():
        return checkpoint.statistics
    if scaling.may_have_been_scaled(model) and scaling.shows_scaling(model):
        raise OpegymError(
            f"{checkpoint.path} was trained under VecNormalize, but {checkpoint.statistics.name} "
            "is not beside it. Train with CheckpointCallback(save_vecnormalize=True), or pass "
            "normalize= with one file for all, or normalize=False if only rewards were scaled."
        )
    return None
