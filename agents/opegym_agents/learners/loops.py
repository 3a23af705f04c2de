"""The learners' rules, and a compiled loop that runs them in a tabular model."""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray, lazily

UCB, THOMPSON, SARSA = 0, 1, 2


class Tables(NamedTuple):
    """A learner's settings, and its tables by (step, state, action)."""

    rule: int
    bonus: float
    rate: float
    epsilon: float
    scale: float
    q: FloatArray
    visits: FloatArray
    reward_sums: FloatArray
    moves: FloatArray  # One more axis, for the next state.


class Model(NamedTuple):
    """A model's tables, with probabilities as cumulative sums. Unused ones are empty."""

    moves: FloatArray
    emissions: FloatArray
    rewards: FloatArray
    reward_values: FloatArray
    spread: FloatArray
    gaussian: bool
    terminal: BoolArray


@lazily(error_model="numpy")
def plan(
    tables: Tables, episode: int, rng: np.random.Generator, best: BoolArray, value: FloatArray
) -> None:
    """Mark in `best` the greedy actions for an episode, counted from 1. `value` is scratch space."""
    q, visits, reward_sums, moves = tables.q, tables.visits, tables.reward_sums, tables.moves
    horizon, states, actions = q.shape
    optimism = tables.scale * tables.bonus * np.sqrt(np.log(episode + 1.0))
    for step in range(horizon - 1, -1, -1):
        most = tables.scale * (horizon - step)
        for state in range(states):
            top = 0
            for action in range(actions):
                count = visits[step, state, action]
                if tables.rule != SARSA:
                    worth = most
                    if count:
                        total = reward_sums[step, state, action]
                        for following in range(states):
                            total += (
                                moves[step, state, action, following] * value[step + 1, following]
                            )
                        noise = (
                            tables.scale * rng.standard_normal() / np.sqrt(3.0)
                            if tables.rule == THOMPSON
                            else optimism
                        )
                        worth = min(most, (total + noise * np.sqrt(count)) / count)
                    q[step, state, action] = worth
                lead = q[step, state, action] - q[step, state, top]
                if lead > 0 or (lead == 0 and count < visits[step, state, top]):
                    top = action
            value[step, state] = q[step, state, top]
            for action in range(actions):
                tied = tables.rule == SARSA and q[step, state, action] == value[step, state]
                best[step, state, action] = action == top or tied


@lazily(error_model="numpy")
def choose(
    best: BoolArray, step: int, state: int, epsilon: float, uniform: float
) -> tuple[int, float]:
    """Return an ε-greedy action, with ties shared equally, and its probability."""
    actions, ties, chosen, chance = best.shape[2], 0, 0, 1.0
    for action in range(actions):
        ties += best[step, state, action]
    for action in range(actions):
        share = epsilon / actions + (1 - epsilon) * best[step, state, action] / ties
        if share > 0 and uniform >= 0:
            chosen, chance = action, share
        uniform -= share
    return chosen, chance


@lazily()
def learn(
    tables: Tables, state: IntArray, action: IntArray, reward: FloatArray, first: int, length: int
) -> None:
    """Learn from one episode. Each step has its own tables, so waiting for the end changes nothing."""
    q, visits, reward_sums, moves = tables.q, tables.visits, tables.reward_sums, tables.moves
    for step in range(length):
        row, goes_on = first + step, step + 1 < length
        cell = (step, state[row], action[row])
        if tables.rule == SARSA:
            ahead = q[step + 1, state[row + 1], action[row + 1]] if goes_on else 0.0
            q[cell] += tables.rate * (reward[row] + ahead - q[cell])
        else:
            visits[cell] += 1
            reward_sums[cell] += reward[row]
            if goes_on:
                moves[step, state[row], action[row], state[row + 1]] += 1


@lazily()
def _draw(edges: FloatArray, row: int, uniform: float) -> int:
    outcome = 0
    for edge in range(edges.shape[1] - 1):
        outcome += uniform >= edges[row, edge]
    return outcome


@lazily(error_model="numpy")
def simulate(
    tables: Tables,
    model: Model,
    done: int,
    starts: IntArray,
    history: BoolArray,
    rng: np.random.Generator,
) -> tuple[IntArray, FloatArray, IntArray]:
    """Return an episode from each (state, observation) in `starts`. `history` keeps the policies.

    The arrays are the steps' (state, observation, action) and (reward, propensity), and the episodes'
    (length, final observation, whether a terminal state ended it).
    """
    horizon, observations, actions = tables.q.shape
    moves, emissions, rewards, reward_values, spread, gaussian, terminal = model
    states, value = len(terminal), np.zeros((horizon + 1, observations))
    whole, real = (
        np.empty((3, len(starts) * horizon), np.int64),
        np.empty((2, len(starts) * horizon)),
    )
    ends, row = np.empty((3, len(starts)), np.int64), 0
    seen, taken, earned = whole[1], whole[2], real[0]
    for episode in range(len(starts)):
        best, first = history[episode % len(history)], row
        plan(tables, done + episode + 1, rng, best, value)
        state, observation = starts[episode, 0], starts[episode, 1]
        for step in range(horizon):
            action, real[1, row] = choose(
                best,
                step,
                observation,
                tables.epsilon,
                rng.random() if tables.rule == SARSA else 0.0,
            )
            whole[0, row], seen[row], taken[row] = state, observation, action
            cell = (
                (step if len(moves) > states * actions else 0) * states + state
            ) * actions + action
            following = _draw(moves, cell, rng.random())
            if len(reward_values):
                earned[row] = reward_values[_draw(rewards, cell, rng.random())]
            else:
                earned[row] = rewards[cell, following if rewards.shape[1] > 1 else 0]
            if spread[state, action]:
                earned[row] += spread[state, action] * (
                    rng.standard_normal() if gaussian else 2 * rng.random() - 1
                )
            state, row = following, row + 1
            observation = _draw(emissions, state, rng.random()) if len(emissions) else state
            if terminal[state]:
                break
        ends[0, episode], ends[1, episode], ends[2, episode] = (
            row - first,
            observation,
            terminal[state],
        )
        learn(tables, seen, taken, earned, first, row - first)
    return whole[:, :row], real[:, :row], ends
