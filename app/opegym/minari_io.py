"""Logs to and from Minari datasets. Minari has no field for propensities, so they go in `infos`."""

import dataclasses
import json
import warnings
from typing import Any

import gymnasium as gym
import numpy as np

from opegym.gym_spaces import gym_space, numbered
from opegym_core.arrays import Array
from opegym_core.data.log import Log, LogInfo, with_notes
from opegym_core.data.spaces import Product, Space
from opegym_core.errors import OpegymError, flag, listing
from opegym_core.files import storage
from opegym_core.files.reading.read import read
from opegym_core.files.recorded import merged_notes
from opegym_envs.describe import core_space, shared_info

_BY_STEP = ("propensity", "policy_version", "hidden_state", "action_mask")
_BY_EPISODE = ("final_known", "prior_observation", "env_index")
#: What Minari has no field for, and what could be exported instead.
_NO_FIELD = {
    "unit": ("units", "read_log(log, unit=False)"),
    "weight": ("weights", "read_log(log, weight=False)"),
    "pending": ("pending outcomes", "only the episodes whose rewards have all arrived"),
    "slot_propensity": ("propensities for each slot", "read_log(log, propensity=False)"),
}


def _minari() -> Any:
    try:
        import minari
    except ImportError as error:
        raise OpegymError("This needs Minari: install opegym with its 'minari' extra.") from error
    return minari


def to_minari(log: Log, dataset_id: str, **metadata: Any) -> Any:
    """Return a log as a Minari dataset, which is saved locally. This needs the `minari` extra.

    Propensities go in `infos`, whose row t + 1 belongs to action t. A log with units, weights,
    pending outcomes or propensities for each slot is refused, since Minari would lose them.

    Parameters
    ----------
    log : Log
        The episodes.
    dataset_id : str
        A Minari id that is not yet in use, such as "machine/uniform-v0".
    **metadata
        Keywords for `minari.create_dataset_from_buffers`, such as `author`. Images are stored
        exactly unless you pass `jpeg_encoding=True`.

    Returns
    -------
    minari.MinariDataset
        The dataset, stored under MINARI_DATASETS_PATH or else in Minari's default folder.

    Examples
    --------
    >>> import os, tempfile, unittest.mock
    >>> import gymnasium as gym
    >>> import opegym
    >>> log = opegym.collect(gym.make("Maintenance-POMDP-v0"), "uniform", 5, seed=0)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with unittest.mock.patch.dict(os.environ, MINARI_DATASETS_PATH=folder):
    ...         print(opegym.to_minari(log, "machine/uniform-v0").total_steps)
    60
    """
    _check_nothing_is_lost(log)
    if metadata.get("data_format") in (None, "hdf5"):
        _check_names(log.info.observation_space, log.info.action_space)
    minari, info, buffers = _minari(), dataclasses.replace(log.info, from_table=False), []
    observations, actions = numbered(info.observation_space), numbered(info.action_space)
    for episode, (first, length) in enumerate(zip(log.first_rows, log.lengths, strict=True)):
        rows, last = slice(first, first + length), np.arange(length) == length - 1
        # Infos have a row for the reset, and then one for each step.
        infos = {
            name: np.concatenate([x[rows][:1], x[rows]])
            for name in _BY_STEP
            if (x := getattr(log, name)) is not None
        }
        infos |= {
            name: np.full(length + 1, x[episode])
            for name in _BY_EPISODE
            if (x := getattr(log, name)) is not None
        }
        buffers.append(
            minari.data_collector.EpisodeBuffer(
                observations=observations.decode(
                    np.concatenate([log.observation[rows], log.final_observation[episode, None]])
                ),
                actions=actions.decode(log.action[rows]),
                rewards=log.reward[rows].tolist(),
                terminations=(last & log.terminated[episode]).tolist(),
                truncations=(last & log.truncated[episode]).tolist(),
                # Minari's Arrow storage cannot read back infos without a second axis.
                infos={name: x.reshape(length + 1, -1) for name, x in infos.items()},
            )
        )
    try:
        dataset = minari.create_dataset_from_buffers(
            dataset_id,
            buffers,
            observation_space=gym_space(observations),
            action_space=gym_space(actions),
            **{"jpeg_encoding": False, **metadata},
        )
    except (ValueError, TypeError) as error:
        raise OpegymError(f"Minari cannot create {dataset_id!r}: {error}") from error
    dataset.storage.update_metadata({"opegym": json.dumps(storage.info_to_json(info))})
    return dataset


def _check_nothing_is_lost(log: Log) -> None:
    for name, (what, instead) in _NO_FIELD.items():
        if getattr(log, name) is not None:
            raise OpegymError(
                f"Minari has no place for this log's {what}. Keep them with log.save(), "
                f"or export {instead}."
            )
    if log.dropped_out.any():
        warnings.warn(
            f"Minari will not remember that {log.dropped_out.sum():,} episodes dropped out, so "
            "estimates from the dataset will not allow for them. log.save() remembers it.",
            stacklevel=3,
        )


def _check_names(*spaces: Space) -> None:
    """Refuse a name that HDF5 would read as a path."""
    for space in spaces:
        if isinstance(space, Product):
            _check_names(*space.parts)
            if paths := [name for name in space.names if "/" in name or name in ("", ".")]:
                raise OpegymError(
                    f"Minari's HDF5 files cannot hold the name {paths[0]!r}. Rename that column, "
                    "or pass data_format='arrow'."
                )


def from_minari(
    dataset: Any, *, propensity: str = "propensity", trust_truncations: bool = False
) -> Log:
    """Return a Minari dataset as a log. This needs the `minari` extra.

    Parameters
    ----------
    dataset : minari.MinariDataset or str
        The dataset, or the id of a local one.
    propensity : str, default "propensity"
        The key in `infos` whose row t + 1 is the probability of action t. If the default key is
        absent, the log has no propensities.
    trust_truncations : bool, default False
        Minari's collector marks an abandoned episode as truncated, so one that is truncated before
        the time limit is read as unfinished. True says that the environment itself ended it.

    Returns
    -------
    Log
        The dataset's episodes.

    Examples
    --------
    >>> import os, tempfile, unittest.mock
    >>> import gymnasium as gym
    >>> import opegym
    >>> log = opegym.collect(gym.make("Maintenance-POMDP-v0"), "uniform", 5, seed=0)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with unittest.mock.patch.dict(os.environ, MINARI_DATASETS_PATH=folder):
    ...         dataset = opegym.to_minari(log, "machine/uniform-v0")
    ...         restored = opegym.from_minari("machine/uniform-v0")
    >>> len(restored), float(restored.propensity[0])
    (5, 0.5)
    """
    if isinstance(dataset, str):
        dataset = _loaded(dataset)
    if not isinstance(dataset, _minari().MinariDataset) or not dataset.total_episodes:
        raise OpegymError(f"Expected a Minari dataset with episodes, or its id; found {dataset!r}.")
    trust_truncations = flag("trust_truncations", trust_truncations)
    spec, episodes = dataset.spec.env_spec, list(dataset.iterate_episodes())
    stored = _stored_info(dataset)
    info = stored or _foreign_info(dataset)
    observations, actions = numbered(info.observation_space), numbered(info.action_space)
    seen = [observations.encode(episode.observations) for episode in episodes]

    def from_infos(key: str, rows: slice) -> Array | None:
        if not all(key in (episode.infos or {}) for episode in episodes):
            return None
        found = np.concatenate([np.asarray(episode.infos[key])[rows] for episode in episodes])
        return found[:, 0] if found.shape[1:] == (1,) and key != "action_mask" else found

    arrays: dict[str, Any] = {
        name: from_infos(name, slice(1, None)) for name in _BY_STEP[1:] if stored
    }
    arrays |= {name: from_infos(name, slice(1)) for name in _BY_EPISODE if stored}
    chances = from_infos(propensity, slice(1, None))
    if chances is None and propensity != "propensity":
        raise OpegymError(
            f"Not every episode has {propensity!r} in its infos: "
            f"the first has {list(episodes[0].infos or ())}."
        )
    log = Log(
        info=info,
        observation=np.concatenate([rows[:-1] for rows in seen]),
        action=np.concatenate([actions.encode(episode.actions) for episode in episodes]),
        reward=np.concatenate([episode.rewards for episode in episodes], dtype=np.float64),
        propensity=None if chances is None else chances.astype(np.float64),
        lengths=np.array([len(episode) for episode in episodes]),
        terminated=np.array([bool(episode.terminations[-1]) for episode in episodes]),
        truncated=np.array([bool(episode.truncations[-1]) for episode in episodes]),
        final_observation=np.array([rows[-1] for rows in seen]),
        **{"final_known": np.ones(len(episodes), dtype=bool), **arrays},
    )
    if dataset.storage.jpeg_encoding and _has_images(dataset.observation_space):
        log = with_notes(
            log, "Minari stored the images as JPEG, so they are not exactly those seen."
        )
    if stored:
        return log
    if spec and spec.additional_wrappers:
        log = _with_horizon_of_wrappers(log)
    if not trust_truncations:
        log = _without_false_endings(log)
    return read(log)  # Reading checks foreign rewards and propensities.


def _foreign_info(dataset: Any) -> LogInfo:
    spec = dataset.spec.env_spec
    return LogInfo(
        core_space(dataset.observation_space),
        core_space(dataset.action_space, bounds=True),
        horizon=spec and spec.max_episode_steps,
        environment=spec and spec.id,
    )


def _stored_info(dataset: Any) -> LogInfo | None:
    """Return what `to_minari` stored with the dataset, or with all of those that it combines."""
    metadata = dataset.storage.metadata
    if "opegym" in metadata:
        return storage.info_from_json(metadata["opegym"])
    # Combining drops our metadata. It keeps the infos, which show whether an episode is ours.
    names = metadata.get("combined_datasets")
    if not names or not any("final_known" in (x.infos or {}) for x in dataset.iterate_episodes()):
        return None
    parts = [_loaded(name, "The labels of a combined dataset are in its parts. ") for name in names]
    stored = [_stored_info(part) for part in parts]
    infos = [info or _foreign_info(part) for info, part in zip(stored, parts, strict=True)]
    if len({(info.observation_space, info.action_space) for info in infos}) > 1:
        raise OpegymError(
            f"Minari combined {listing(names)} by the places of their labels, but their labels "
            "differ. Export logs that were read with the same actions= and observations=."
        )
    if None in stored:
        return None
    notes = merged_notes(info.notes for info in infos)
    return dataclasses.replace(shared_info(infos), seed=None, ordered=False, notes=notes)


def _loaded(dataset_id: str, why: str = "") -> Any:
    try:
        return _minari().load_dataset(dataset_id)
    except (FileNotFoundError, ValueError) as error:
        raise OpegymError(f"{why}Minari cannot load {dataset_id!r}: {error}") from error


def _has_images(space: gym.Space[Any]) -> bool:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.values() if isinstance(space, gym.spaces.Dict) else space.spaces
        return any(map(_has_images, parts))
    return bool(_minari().dataset.minari_storage.is_image_space(space))


def _with_horizon_of_wrappers(log: Log) -> Log:
    """Return the log with the horizon at which its episodes run out of time, as above a frame skip."""
    longest = int(log.lengths.max())
    cut_together = (log.truncated & ~log.terminated & (log.lengths == longest)).sum() > 1
    if log.info.horizon is None or longest >= log.info.horizon or not cut_together:
        return log
    note = (
        f"The time limit is declared as {log.info.horizon:,} steps, but the wrapped environment's "
        f"episodes are truncated after {longest:,}, which is taken for the horizon."
    )
    info = dataclasses.replace(log.info, horizon=longest)
    return with_notes(dataclasses.replace(log, info=info), note)


def _without_false_endings(log: Log) -> Log:
    early = log.truncated & ~log.terminated & (log.lengths < (log.info.horizon or 0))
    if not early.any():
        return log
    note = (
        f"{early.sum():,} episodes are truncated before the time limit, as Minari marks abandoned "
        "ones, so they count as unfinished. If the environment ended them, pass "
        "trust_truncations=True."
    )
    return with_notes(dataclasses.replace(log, truncated=log.truncated & ~early), note)
