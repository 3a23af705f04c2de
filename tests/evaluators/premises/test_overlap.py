import gymnasium as gym
import numpy as np
import pytest
from scipy.special import softmax

import opegym
from support import assert_close, codes, toy_text


def half_covered():
    """In observation 0 the logger never takes action 1."""
    rng = np.random.default_rng(1)
    state = rng.integers(2, size=2000)
    rows = {"observation": state, "action": state * rng.integers(2, size=2000)}
    return opegym.read_log(
        rows | {"reward": rng.random(2000), "propensity": np.where(state, 0.5, 1)}
    )


@pytest.mark.parametrize("method", ["is", "wpdis", "dr"])
@pytest.mark.parametrize("target", [1, [0.98, 0.02], 0])
def test_a_clip_that_never_binds_changes_nothing(method, target):
    plain, clipped = (
        opegym.evaluate(half_covered(), target, method=method, clip=clip) for clip in (None, 100)
    )
    assert_close(clipped.to_dict(), plain.to_dict())


def test_a_clip_that_binds_does_not_hide_what_the_log_lacks():
    estimate = opegym.evaluate(half_covered(), 1, method="is", clip=1.5)
    assert (estimate.verdict, "no-overlap" in codes(estimate)) == ("unidentified", True)


def test_the_interval_allows_for_the_clipped_mass():
    action = np.arange(4000) % 2
    log = opegym.read_log(
        {"action": action, "reward": 1.0 * action, "propensity": np.full(4000, 0.5)}
    )
    estimate = opegym.evaluate(log, [0.1, 0.9], method="is", clip=1.2)
    assert (estimate.value, estimate.verdict) == (pytest.approx(0.6), "supported")
    assert 0.9 in estimate.interval


def clinic(group, *, actions=2, recorded=True, rows=10_000, seed=0, **declared):
    """Return a log in which a group never gets action 1, and the value of giving it to all.

    The action gains 0.5, but would cost that group 100. The group is 1% of the patients.
    """
    rng = np.random.default_rng(seed)
    age, ward = rng.uniform(0, 100, rows), rng.integers(3, size=rows)
    barred = (age > 50) & (age < 51) if group == "middle" else age > 99
    others = np.delete(np.arange(actions), 1)
    action = np.where(barred, rng.choice(others, rows), rng.integers(actions, size=rows))
    columns = {
        "label": {"ward": np.where(barred, "allergy", ward.astype(str))},
        "unused": {"ward": ward},
        "label among features": {"allergy": np.where(barred, "yes", "no"), "x": rng.random(rows)},
    }.get(group, {"age": age, "x": rng.random(rows)})
    table = columns | {"action": action, "reward": 0.5 * (action == 1) + rng.normal(size=rows)}
    if recorded:
        table["propensity"] = 1 / (actions - barred)
    return opegym.read_log(table, observation=list(columns), **declared), 0.99 * 0.5 - 0.01 * 100


@pytest.mark.slow
@pytest.mark.parametrize(
    ("group", "actions", "recorded"),
    [
        *(("label", actions, recorded) for actions in (2, 3) for recorded in (True, False)),
        ("oldest", 2, True),
        ("oldest", 3, True),
        ("oldest", 2, False),
        ("middle", 3, True),
        ("label among features", 3, True),
        ("unused", 2, True),
    ],
)
def test_an_action_that_a_small_group_never_gets_needs_a_declared_range(group, actions, recorded):
    log, truth = clinic(group, actions=actions, recorded=recorded)
    estimate = opegym.evaluate(log, 1)
    (warning,) = (x for x in estimate.warnings if x.code == "no-overlap")
    assert (estimate.verdict, "reward_range=" in warning.message) == ("doubtful", True)
    declared = opegym.evaluate(log, 1, reward_range=(-150, 10))
    assert (declared.verdict, truth in declared.interval) == ("supported", True)
    assert opegym.evaluate(log, 0).verdict == "supported"


@pytest.mark.parametrize("declared", [{}, {"weight": "ones"}, {"unit": "person"}])
def test_an_action_that_a_group_never_gets_is_not_safe_to_deploy(declared):
    rng, rows = np.random.default_rng(0), 5000
    barred = rng.random(rows) < 0.01
    action = rng.integers(2, size=rows) * ~barred
    table = {"observation": barred, "action": action, "reward": action + rng.normal(size=rows)}
    extras = {"ones": np.ones(rows), "person": np.arange(rows) // 2}
    log = opegym.read_log(table | {x: extras[x] for x in declared.values()}, **declared)
    comparison = opegym.compare(log, {"drug": 1})
    assert comparison.gain("drug").verdict == "doubtful"


@pytest.mark.parametrize("method", ["model", "wdr"])
def test_a_bound_does_not_take_the_logged_range_on_trust(method):
    open_ended = opegym.evaluate(half_covered(), 1, method=method)
    assert (open_ended.verdict, open_ended.interval) == ("unidentified", (-np.inf, np.inf))
    declared = opegym.evaluate(half_covered(), 1, method=method, reward_range=(0, 1))
    assert declared.interval == pytest.approx((0.25, 0.75), abs=0.1)


@pytest.mark.parametrize("recorded", [True, False])
def test_cells_that_luck_left_empty_stay_supported(recorded):
    rng, rows = np.random.default_rng(0), 3000
    state, action = rng.zipf(1.7, rows) % 60, rng.choice(3, rows, p=[0.8, 0.1, 0.1])
    table = {"observation": state, "action": action, "reward": rng.random(rows) + (action == 1)}
    table |= {"propensity": np.where(action, 0.1, 0.8)} if recorded else {}
    estimate = opegym.evaluate(opegym.read_log(table), 1, method="model")
    assert estimate.diagnostics["unvisited_mass"] > 0.01
    assert (estimate.verdict, 1.5 in estimate.interval) == ("supported", True)


@pytest.mark.parametrize(
    ("method", "recorded"), [("model", False), ("model", True), ("wpdis", True)]
)
def test_a_logger_with_very_rare_actions_covers_itself(method, recorded):
    rng, rows = np.random.default_rng(0), 30_000
    logger, state = rng.dirichlet(np.full(10, 0.2), 100), rng.integers(100, size=rows)
    action = (rng.random((rows, 1)) > logger[state].cumsum(axis=1)).sum(axis=1)
    table = {"observation": state, "action": action, "reward": rng.random(rows)}
    table |= {"propensity": logger[state, action]} if recorded else {}
    estimate = opegym.evaluate(opegym.read_log(table), logger, method=method)
    assert (estimate.verdict, 0.5 in estimate.interval) == ("supported", True)


def test_a_propensity_that_fades_with_a_feature_is_no_rule():
    rng, rows = np.random.default_rng(0), 20_000
    x = rng.normal(size=rows)
    chances = softmax(np.outer(x, [-1.5, 0, 1.5]), axis=1)
    action = (rng.random((rows, 1)) > chances.cumsum(axis=1)).sum(axis=1)
    table = {"observation": x, "action": action, "reward": rng.random(rows)}
    log = opegym.read_log(table | {"propensity": chances[np.arange(rows), action]})
    assert "no-overlap" not in codes(opegym.evaluate(log, [0.05, 0.9, 0.05], method="wpdis"))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "wdr", "model"])
@pytest.mark.parametrize("slip", [0.002, 0.005])
def test_the_interval_allows_for_a_cliff_that_the_logger_never_steps_off(method, slip):
    env = toy_text("CliffWalking", max_episode_steps=40)
    shortest = np.tile([0.0, 1, 0, 0], (48, 1))
    shortest[36], shortest[[11, 23, 35]] = [1, 0, 0, 0], [0, 0, 1, 0]
    logger, target = 0.8 * shortest + 0.05, (1 - 4 * slip) * shortest + slip
    logger[25:35, 2] = logger[36, 1] = 0
    log = opegym.collect(env, logger / logger.sum(axis=1, keepdims=True), 1000, seed=0)
    estimate = opegym.evaluate(log, target, method=method, reward_range=(-100, 0))
    assert opegym.true_value(env, target) in estimate.interval
    assert opegym.evaluate(log, target, method=method).verdict != "supported"


@pytest.mark.parametrize("method", ["model", "wdr"])
def test_an_action_that_is_ruled_out_may_lead_to_a_state_that_the_log_lacks(method):
    """Action 1 would lead to a trap that costs 1 at each of the nine later steps."""
    steps = np.tile(np.arange(10), 500)
    reward = np.random.default_rng(0).uniform(-0.1, 0, len(steps))
    table = {"episode": np.arange(500).repeat(10), "observation": 1 * (steps > 0), "reward": reward}
    table |= {"action": 0 * steps, "propensity": np.ones(len(steps))}
    log = opegym.read_log(table, actions=2, horizon=10, reward_range=(-1, 0))
    estimate = opegym.evaluate(log, [[0.96, 0.04], [1, 0]], method=method)
    assert 0.96 * -0.5 + 0.04 * -9.05 in estimate.interval


def test_wdr_covers_when_its_influence_terms_all_but_vanish():
    """The first action costs 1 and pays 10 a step later, so the target earns exactly 9."""
    missed, episodes = 0, 500
    for seed in range(40):
        action = np.random.default_rng(seed).integers(2, size=(episodes, 2))
        table = {"episode": np.arange(episodes).repeat(2), "observation": np.tile([0, 1], episodes)}
        table |= {"action": action.ravel(), "reward": np.outer(action[:, 0], [-1.0, 10]).ravel()}
        log = opegym.read_log(table | {"propensity": np.full(2 * episodes, 0.5)}, horizon=2)
        estimate = opegym.evaluate(log, 1, method="wdr")
        assert (estimate.verdict, estimate.interval.width < 0.3) == ("supported", True)
        missed += 9 not in estimate.interval
    assert missed <= 2


@pytest.mark.parametrize("seed", range(5))
def test_wdr_covers_when_a_fold_lacks_the_cells_that_the_target_needs(seed):
    """Each observation shows the best action once, and rewards have no noise."""
    rng, rows = np.random.default_rng(seed), np.arange(4000)
    state, action = rows % 80, (rows >= 3920) * 1
    order = rng.permutation(rows)
    table = {"observation": state[order], "action": action[order], "reward": action[order] * 1.0}
    assert 1 in opegym.evaluate(opegym.read_log(table), 1, method="wdr").interval


@pytest.mark.slow
def test_a_proxy_methods_interval_follows_the_curve_of_its_recursion():
    """An error in how long a machine stays broken compounds, so low estimates look precise."""
    env = gym.make("Maintenance-POMDP-v0")
    target = env.unwrapped.policies["never-fix"]
    estimates = [
        opegym.evaluate(
            opegym.collect(env, "expert", 1000, seed=seed), target, method="proximal-history"
        )
        for seed in range(16)
    ]
    truth = opegym.true_value(env, target)
    missed = [truth not in x.interval for x in estimates if x.verdict == "supported"]
    assert len(missed) >= 8 and sum(missed) <= 1


def test_a_proxy_method_doubts_an_action_that_is_never_taken_in_one_hidden_state():
    env = gym.make("Maintenance-POMDP-v0", expert_fixes_broken=1.0)
    log, target = opegym.collect(env, "expert", 3000, seed=0), env.unwrapped.policies["never-fix"]
    assert opegym.evaluate(log, target, method="proximal-history").verdict != "supported"
