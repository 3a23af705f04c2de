import itertools

import gymnasium as gym
import numpy as np
import pytest

import opegym
from opegym_evaluators.fits.latent import search
from opegym_evaluators.fits.latent.parameters import Family, normalised
from opegym_evaluators.fits.latent.posterior import Posterior
from opegym_evaluators.fits.latent.symbols import Symbols
from opegym_evaluators.sample.sample import Sample
from support import SecondHot, assert_mean_near, codes, maintenance, random_mdp, random_table


@pytest.fixture(scope="module")
def expert():
    log = opegym.collect(maintenance(), "expert", 3000, seed=0)
    return log, opegym.fit_latent(log)


def random_start(noise):
    rng = np.random.default_rng(0)
    log = opegym.collect(random_mdp(rng, reward_noise=noise), "uniform", 60, seed=0)
    family = Family(Symbols(Sample(log).cells), 2, logger_reads=True)
    return log, family, search._starts(family, rng, None), family.symbols.sequences(np.arange(60))


def test_likelihood_equals_a_sum_over_hidden_paths():
    log, family, tables, data = random_start(noise=0)
    t, total = {name: table[3] for name, table in tables.items()}, 0
    classes = np.unique(log.reward, return_inverse=True)[1]
    for first, length in zip(log.first_rows, log.lengths, strict=True):
        chance = 0
        for path in itertools.product(range(2), repeat=length):
            p = t["start"][path[0]]
            for step, s in enumerate(path):
                o, a = log.observation[first + step], log.action[first + step]
                p *= (
                    t["reading"][s, o]
                    * t["logger"][s, o, a]
                    * t["reward"][s, a, classes[first + step]]
                )
                p *= 1 if step == 3 else t["ending"][s, a, int(step == length - 1)]
                p *= t["moves"][s, a, path[step + 1]] if step < length - 1 else 1
            chance += p
        total += np.log(chance)
    assert family.improve(tables, data)[0][3] == pytest.approx(total)


@pytest.mark.parametrize("noise", [0, 0.5])
def test_em_climbs_and_scores_are_the_likelihoods_gradient(noise):
    _, family, tables, data = random_start(noise)
    likelihood, better = family.improve(tables, data)
    assert (family.improve(better, data)[0] > likelihood).all()
    scores = (
        Posterior(family, {name: table[:1] for name, table in tables.items()})
        .scores(np.arange(60))
        .sum(axis=0)
    )
    direction, moved, used = np.random.default_rng(1).normal(size=len(scores)), {}, 0
    for name, shape in family.shapes.items():
        nudge = 1e-6 * direction[used : (used := used + np.prod(shape))].reshape(shape)
        moved[name] = tables[name] + nudge if name == "mean" else tables[name] * np.exp(nudge)
        moved[name] = moved[name] if name in ("mean", "deviation") else normalised(moved[name])
    slope = (family.improve(moved, data)[0][0] - likelihood[0]) / 1e-6
    assert slope == pytest.approx(scores @ direction, rel=0.01 if noise else 1e-4)


@pytest.mark.parametrize("policy", ["fix-if-hot", "never-fix", SecondHot()])
def test_one_fit_values_many_policies_and_runs_as_an_environment(expert, policy):
    log, fit = expert
    estimate = opegym.evaluate(log, policy, fit=fit, gamma=0.95)
    assert (estimate.method, estimate.verdict, fit.hidden_states) == ("latent", "supported", 2)
    truth = opegym.true_value(maintenance(), policy, gamma=0.95)
    assert abs(estimate.value - truth) < estimate.interval.width < 0.1 * abs(truth)
    env, table = (
        gym.make("Tabular-v0", model=fit.model),
        maintenance().unwrapped.policies.get(policy, policy),
    )
    assert opegym.true_value(env, table, gamma=0.95) == pytest.approx(estimate.value)
    assert opegym.true_value(env, fit.logger) == pytest.approx(log.returns().mean(), abs=0.05)
    assert "mean reward -11" in str(fit)


def test_auto_turns_to_it(expert):
    estimate = opegym.evaluate(expert[0], "never-fix")
    assert (estimate.method, estimate.value) == (
        "latent",
        opegym.evaluate(expert[0], "never-fix", fit=expert[1]).value,
    )
    with pytest.raises(opegym.OpegymError, match="same Log"):
        opegym.evaluate(expert[0][:9], "never-fix", fit=expert[1])


def test_unequal_episodes_gaussian_rewards_and_a_logger_that_reads():
    rng = np.random.default_rng(0)
    env = random_mdp(
        rng, horizon=8, emissions=[[0.8, 0.2], [0.2, 0.8], [0.5, 0.5]], reward_noise=0.2
    )
    logger = opegym.StatePolicy(
        [[[0.9, 0.1], [0.5, 0.5]], [[0.5, 0.5], [0.1, 0.9]], [[0.5, 0.5]] * 2]
    )
    policy, errors = random_table(rng, 2, 2), []
    for seed in range(8):
        log = opegym.collect(env, logger, 3000, seed=seed)
        fit = opegym.fit_latent(log)
        assert (fit.hidden_states, fit.family.logger_reads) == (2, True)
        estimate = opegym.evaluate(log, policy, fit=fit)
        errors.append(
            (estimate.value - opegym.true_value(env, policy))
            / estimate.diagnostics["standard_error"]
        )
    assert np.abs(errors).max() < 3.5
    assert_mean_near(
        opegym.collect(gym.make("Tabular-v0", model=fit.model), policy, 20_000, seed=0).returns(),
        estimate.value,
    )


def test_too_few_states_are_doubtful(expert):
    assert "poor-fit" in codes(
        opegym.evaluate(expert[0], "never-fix", method="latent", hidden_states=1)
    )


def test_dynamics_that_change_with_time_are_doubtful():
    early, late = (maintenance(break_probability=p).unwrapped.model for p in (0.05, 0.3))
    model = opegym.TabularModel(
        start=early.start,
        transitions=[early.transitions[0]] * 6 + [late.transitions[0]] * 6,
        rewards=[early.mean_rewards[0]] * 12,
        emissions=early.emissions,
    )
    log = opegym.collect(
        gym.make("Tabular-v0", model=model),
        opegym.StatePolicy([[0.9, 0.1], [0.1, 0.9]]),
        3000,
        seed=0,
    )
    assert opegym.evaluate(log, [1, 0], method="latent").verdict == "doubtful"


def test_a_logger_that_never_leaves_a_broken_machine_cannot_value_never_fix():
    log = opegym.collect(maintenance(expert_fixes_broken=1), "expert", 2000, seed=0)
    assert opegym.evaluate(log, "never-fix").verdict != "supported"
