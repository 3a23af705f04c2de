"""Recording a model while it trains, with the probability of each action that it took."""

import copy
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from opegym_agents.sb3.greedy import GreedyWatcher
from opegym_agents.sb3.network import Network
from opegym_core.arrays import Array, FloatArray
from opegym_core.data.log import Log, LogInfo
from opegym_core.data.spaces import joint_mask
from opegym_core.errors import OpegymError
from opegym_envs import describe
from opegym_envs.recording.destination import Destination, claim
from opegym_envs.recording.tape import NO_VALUE, PathLike, Streams, Tape, copier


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

    _info: LogInfo

    def __init__(self, path: PathLike | None = None, *, overwrite: bool = False) -> None:
        super().__init__()
        self._path, self._overwrite = claim(path, overwrite), overwrite
        self._tape: Tape | None = None
        self._policy_key: object = None
        self._version = NO_VALUE
        self._stopped_at: object = None
        self._greedy: GreedyWatcher | None = None

    @property
    def log(self) -> Log:
        """The record so far, with running episodes marked as unfinished."""
        if self._tape is None:
            raise OpegymError("Nothing is recorded yet: call model.learn(n, callback=recorder).")
        return self._destination.log

    def _on_training_start(self) -> None:
        model: Any = self.model
        self._network = Network(model)
        if self._greedy is not None:
            self._greedy.stop()  # The last run ended in an exception.
        self._greedy = GreedyWatcher(self._network) if self._network.greedy else None
        normalizer, self._tap = model.get_vec_normalize_env(), None
        if normalizer is not None:
            if not isinstance(normalizer.venv, _Tap):
                normalizer.venv = _Tap(normalizer.venv)
            self._tap = normalizer.venv
        info = _log_info(self._tap or model.env, model.seed)
        if self._tape is None:
            self._tape = Tape(info)
            self._destination = Destination(self, self._tape, self._path, self._overwrite)
        elif (info.observation_space, info.action_space) != (
            self._info.observation_space,
            self._info.action_space,
        ):
            raise OpegymError("This recorder holds a log of other spaces. Use a new one.")
        self._info, self._copy = info, copier(info.observation_space)
        self._base = model.env.unwrapped
        if model._last_obs is self._stopped_at:
            return  # reset_num_timesteps=False continues the running episodes.
        self._streams = Streams(self._tape, model.n_envs)
        batch = model._last_obs if normalizer is None else normalizer.get_original_obs()
        # Episodes that were under way before recording began have lost their first steps.
        resumed = not self.locals.get("reset_num_timesteps", True) and model.num_timesteps > 0
        self._skipping = [resumed and not _known_to_start(model, s) for s in range(model.n_envs)]
        for stream, observation in enumerate(self._values(batch)):
            self._begin(stream, observation)

    def _on_step(self) -> bool:
        found, tap = self.locals, self._tap
        received = found["clipped_actions"] if "clipped_actions" in found else found["actions"]
        actions = self._info.action_space.unstack(np.array(received))
        propensities = self._propensities(received)
        observations = self._values(found["new_obs"] if tap is None else tap.observation)
        rewards = (found["rewards"] if tap is None else tap.reward).tolist()
        masks = found.get("action_masks")
        for stream, (done, info) in enumerate(
            zip(found["dones"].tolist(), found["infos"], strict=True)
        ):
            following = observations[stream]
            if done:
                following = self._copy(
                    info["terminal_observation"] if tap is None else tap.final[stream]
                )
            if not self._skipping[stream]:
                truncated = done and info.get("TimeLimit.truncated", False)
                self._streams.add(
                    *(stream, actions[stream], self._in_range(rewards[stream]), following),
                    *(done and not truncated, truncated, propensities[stream], self._version),
                    mask=None
                    if masks is None
                    else joint_mask(masks[stream], self._info.action_space),
                )
            if done:
                self._skipping[stream] = False
                self._begin(stream, observations[stream])
        self._stopped_at = found["new_obs"]
        return True

    def _on_training_end(self) -> None:
        if self._greedy is not None:
            self._greedy.stop()
        if self._tap is not None:
            normalizer: Any = self.model.get_vec_normalize_env()
            normalizer.venv = self._tap.venv
        self._destination.save_all()

    def _values(self, batch: Any) -> list[Any]:
        return self._info.observation_space.unstack(
            copy.deepcopy(batch) if isinstance(batch, dict) else np.array(batch)
        )

    def _begin(self, stream: int, observation: Any) -> None:
        prior = self._base.reset_infos[stream].get("prior_observation", NO_VALUE)
        self._streams.begin(stream, observation, prior)

    def _in_range(self, reward: float) -> float:
        """Undo the rounding by which a float32 reward can leave the environment's range."""
        if self._info.reward_range is None:
            return reward
        low, high = self._info.reward_range
        nearest = min(max(reward, low), high)
        return nearest if abs(nearest - reward) <= 1e-6 * abs(reward) else reward

    def _propensities(self, received: Array) -> list[float]:
        """Return each action's probability, and advance the version if the policy has changed.

        Inside `on_step`, the weights and `model._last_obs` are still those that chose the action.
        """
        model: Any = self.model
        count = model.n_envs
        warming_up = model.num_timesteps - count < getattr(model, "learning_starts", 0)
        warming_up &= not (model.use_sde and getattr(model, "use_sde_at_warmup", False))
        exploration = 1.0 if warming_up else getattr(model, "exploration_rate", 0.0)
        key = (id(model), 0 if warming_up else model._n_updates, exploration)
        self._version += key != self._policy_key
        self._policy_key = key

        if self._greedy is None:
            return list(self._sampled_chances(received, warming_up).tolist())
        taken, floor = received.tolist(), exploration / int(model.action_space.n)
        best = taken if warming_up else self._greedy.actions(model._last_obs)
        return [floor + (1 - exploration) * (a == b) for a, b in zip(taken, best, strict=True)]

    def _sampled_chances(self, received: Array, warming_up: bool) -> FloatArray:
        model: Any = self.model
        count, network, space = model.n_envs, self._network, model.action_space
        if getattr(model, "action_noise", None) is not None:
            return np.full(count, np.nan)
        if warming_up:
            return np.full(count, 1 / np.prod((space.high - space.low).astype(np.float64)))
        if model.use_sde or not network.has_distribution:
            return np.full(count, np.nan)
        if not hasattr(space, "low"):
            return np.asarray(np.exp(self.locals["log_probs"].cpu().numpy(), dtype=np.float64))
        memory = np.zeros(count)
        if network.recurrent:
            states = np.array([part.cpu().numpy() for part in model._last_lstm_states.pi])
            memory = states.transpose(2, 0, 1, 3) * ~model._last_episode_starts[:, None, None, None]
        return network.gaussian(model._last_obs, memory).density(received)


def _known_to_start(model: Any, stream: int) -> bool:
    # Off-policy models set these flags at the first reset and never again.
    return not hasattr(model, "replay_buffer") and bool(model._last_episode_starts[stream])


class _Tap(VecEnvWrapper):
    """Sits beneath `VecNormalize`, which scales rewards and clips final observations for good."""

    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> Any:
        self.observation, self.reward, _, infos = result = self.venv.step_wait()
        self.final = [info.get("terminal_observation") for info in infos]
        return result


def _log_info(envs: VecEnv, seed: int | None) -> LogInfo:
    """Describe the environments by their attributes, since they may live in other processes."""
    spec = envs.get_attr("spec", 0)[0]
    ours = envs.has_attr("start_many")
    wrappers = [wrapper.name for wrapper in spec.additional_wrappers] if spec else ["unknown"]
    limits = [spec and spec.max_episode_steps, envs.get_attr("horizon", 0)[0] if ours else None]
    unchanged = ours and all(name in describe.WATCHERS for name in wrappers)
    return LogInfo(
        describe.core_space(envs.observation_space),
        describe.core_space(envs.action_space, bounds=True),
        horizon=min(filter(None, limits), default=None),
        reward_range=envs.get_attr("reward_range", 0)[0] if unchanged else None,
        environment=spec and spec.id,
        environment_keywords=spec and describe.plain_keywords(spec.kwargs),
        seed=seed,
    )
