"""Recording a model while it trains, with the probability of each action that it took."""

import weakref
from collections.abc import Callable
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from opegym_agents.sb3.propensities import Propensities
from opegym_agents.sb3.tap import Tap, clocks, log_info, tap_on
from opegym_core.data.log import Log, LogInfo
from opegym_core.data.spaces import joint_mask
from opegym_core.errors import OpegymError
from opegym_envs.clocks import Clock, limit_counts_steps
from opegym_envs.recording.blocks import NO_VALUE
from opegym_envs.recording.destination import Destination, claim
from opegym_envs.recording.tape import PathLike, Streams, Tape, copier, splitter


class RecordCallback(BaseCallback):
    """A Stable-Baselines3 callback that records training, with each action's propensity.

    The trained weights are bit-identical to those of an unrecorded run. Transitions are taken
    beneath `VecNormalize`. Propensities are null for TD3, DDPG, action noise and gSDE.

    Parameters
    ----------
    path : str or path-like, optional
        A folder, to which finished episodes are added every few seconds, or a name that ends in
        .parquet for one file. By default the record stays in memory.
    overwrite : bool, default False
        Whether an existing file may be replaced.

    Attributes
    ----------
    log : Log
        The record so far, with running episodes marked as unfinished.

    Examples
    --------
    >>> import opegym
    >>> from stable_baselines3 import PPO
    >>> recorder = opegym.RecordCallback()
    >>> model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, seed=0, device="cpu")
    >>> model = model.learn(128, callback=recorder)
    >>> recorder.log.steps, round(float(recorder.log.propensity[0]), 1)
    (128, 0.5)
    """

    __no_type_check__ = True  # `get_type_hints` fails on the attributes of SB3's base class.

    def __init__(self, path: PathLike | None = None, *, overwrite: bool = False) -> None:
        super().__init__()
        self._path, self._overwrite = claim(path, overwrite), overwrite
        self._tape: Tape | None = None
        self._tap: Tap | None = None
        self._moves = 0  # Of the tap, when this recorder last looked.
        self._handed_to_model: object = None
        self._detach: Callable[[], object] | None = None

    @property
    def log(self) -> Log:
        """The record so far, with running episodes marked as unfinished."""
        if self._tape is None:
            raise OpegymError("Nothing is recorded yet: call model.learn(n, callback=recorder).")
        return self._destination.log

    def _on_training_start(self) -> None:
        model: Any = self.model
        if not isinstance(model, OnPolicyAlgorithm | OffPolicyAlgorithm):
            raise OpegymError(
                f"{type(model).__name__} does not show its steps to a callback. Wrap its "
                "environment in RecordTrajectories instead."
            )
        tap = tap_on(model, self._tap)
        self._open(log_info(tap.envs, model.seed))
        self._listen(tap)
        self._propensities = Propensities(model)
        self._policy: object = object()  # Anything may have changed the weights between two runs.
        self._clocks: list[Clock] | None = clocks(tap.envs)
        lost_track = tap is not self._tap or tap.moves != self._moves
        if lost_track:
            self._tap = tap
            self._wait_for_new_episodes(tap)
        # A run that a callback stopped has stepped its environment without telling the model.
        was_stopped = model._last_obs is not self._handed_to_model
        self._model_is_behind = (lost_track or was_stopped) and not tap.was_just_reset

    def _listen(self, tap: Tap) -> None:
        tap.attach()
        self._stop_listening()  # After an exception, SB3 never says that the last run has ended.
        self._detach = weakref.finalize(self, tap.detach)

    def _stop_listening(self) -> None:
        if self._detach is not None:
            self._detach()
            self._detach = None

    def _open(self, info: LogInfo) -> None:
        spaces = (info.observation_space, info.action_space)
        if self._tape is None:
            tape = Tape(info)
            self._destination = Destination(self, tape, self._path, self._overwrite)
            self._version = self._destination.reserve_versions() - 1
            self._tape, self._copy = tape, copier(info.observation_space)
            self._observations, self._actions = spaces
            self._split_observations, self._split_actions = map(splitter, spaces)
        elif spaces != (self._observations, self._actions):
            raise OpegymError("This recorder holds a log of other spaces. Use a new one.")
        elif self._destination.inherited:  # The parent goes on with the versions that it reserved.
            self._version = max(self._version, self._destination.reserve_versions() - 1)

    def _wait_for_new_episodes(self, tap: Tap) -> None:
        """Leave running episodes unfinished, and skip any whose first steps went unrecorded."""
        assert self._tape is not None
        self._streams, self._moves = Streams(self._tape, tap.envs.num_envs), tap.moves
        self._skipping = [not at_start for at_start in tap.at_start]
        for stream, observation in enumerate(self._split_observations(tap.observation)):
            self._begin(tap, stream, observation)

    def _on_step(self) -> bool:
        found, tap = self.locals, self._tap
        assert tap is not None
        self._moves += 1
        if tap.moves == self._moves:
            self._record(tap, found)
        else:  # Something else has used the environment, such as an evaluation.
            self._wait_for_new_episodes(tap)
            self._model_is_behind = True
        self._handed_to_model = found["new_obs"]
        return True

    def _record(self, tap: Tap, found: dict[str, Any]) -> None:
        if self._clocks is not None:
            self._check_horizon(tap, self._clocks)
        received = found["clipped_actions"] if "clipped_actions" in found else found["actions"]
        actions = self._split_actions(received)
        propensities = self._propensities.of(received, found)
        if self._propensities.policy != self._policy:
            self._policy, self._version = self._propensities.policy, self._version + 1
        observations, rewards = self._split_observations(tap.observation), tap.reward.tolist()
        masks = found.get("action_masks")
        for stream, done in enumerate(tap.at_start):
            if not self._skipping[stream]:
                # A model that is behind sees something else in each stream: a policy of its own.
                self._version += self._model_is_behind
                truncated = done and found["infos"][stream].get("TimeLimit.truncated", False)
                self._streams.add(
                    stream,
                    actions[stream],
                    rewards[stream],
                    self._copy(tap.final[stream]) if done else observations[stream],
                    done and not truncated,
                    truncated,
                    propensities[stream],
                    self._version,
                    None if masks is None else joint_mask(masks[stream], self._actions),
                )
            if done:
                self._skipping[stream] = False
                self._begin(tap, stream, observations[stream])
        if self._model_is_behind:
            self._model_is_behind, self._policy = False, object()

    def _on_training_end(self) -> None:
        self._stop_listening()
        self._destination.close()

    def _check_horizon(self, tap: Tap, before: list[Clock]) -> None:
        self._clocks = None
        if not limit_counts_steps(clocks(tap.envs), before):
            self._streams.tape.forget_horizon()

    def _begin(self, tap: Tap, stream: int, observation: Any) -> None:
        prior = tap.envs.unwrapped.reset_infos[stream].get("prior_observation", NO_VALUE)
        self._streams.begin(stream, observation, prior)
