"""Every export and every command on a small and a large input, slowest first, in imports.

Each run draws a fresh log from a problem of the suite. Each call is the first of a new process, so
it pays for what it imports on the way. Name some exports or commands to time only those.
"""

import argparse
import copy
import dataclasses
import os
import statistics
import sys
import tempfile
from functools import cached_property, partial
from pathlib import Path

import gymnasium as gym
import numpy as np

import opegym
from draws import Size, draw_table
from opegym.cli import _COMMANDS
from timing import IMPORTS, first_call, import_seconds, process_seconds, report

STEPS = {"small": 2_000, "large": 20_000}
LIMIT = 60  # Imports.
OPEN_BANDIT_FLAGS = (
    "--action item_id --reward click --propensity propensity_score --observation "
    + ",".join(f"user_feature_{number}" for number in range(4))
)


class Inputs:
    """A log of about so many `steps` from a problem of the suite, and whatever else a call needs."""

    def __init__(self, problem, steps, seed, folder):
        self.steps, self.seed, self.folder = steps, seed, Path(folder)
        problem = opegym.benchmark_problems()[problem]
        length = dataclasses.replace(problem, episodes=50).log(seed).lengths.mean()
        self.problem = dataclasses.replace(problem, episodes=round(steps / length))
        self.env, self.targets = copy.deepcopy(problem.env), problem.targets
        self.target = next(iter(self.targets.values()))

    @cached_property
    def log(self):
        return self.problem.log(self.seed)

    @cached_property
    def path(self):
        self.log.save(self.folder / "log.parquet")
        return self.folder / "log.parquet"

    def of(self, problem):
        """Return the same for a problem that suits a call which not every log does."""
        return Inputs(problem, self.steps, self.seed, self.folder)

    def collecting(self, env=None, agent="uniform"):
        env = env or gym.make("Maintenance-POMDP-v0")
        return partial(opegym.collect, env, agent, self.steps // 12, seed=self.seed)


def on_log(name, *attributes, problem=None):
    """Return the entry of a function that takes the log, and then these of the inputs."""

    def entry(inputs):
        inputs = inputs.of(problem) if problem else inputs
        return partial(getattr(opegym, name), inputs.log, *(getattr(inputs, x) for x in attributes))

    return entry


def wrapping(name, *arguments):
    return lambda x: x.collecting(
        getattr(opegym, name)(gym.make("Maintenance-POMDP-v0"), *arguments)
    )


def learning(name):
    return lambda x: x.collecting(gym.make("Nonstationary-MDP-v0"), getattr(opegym, name)())


def recording(inputs, vector=False):
    name, copies = "Maintenance-POMDP-v0", 10 if vector else 1
    if vector:
        env = opegym.RecordVectorTrajectories(gym.make_vec(name, copies))
    else:
        env = opegym.RecordTrajectories(gym.make(name))

    def run():
        env.reset(seed=inputs.seed)
        for _ in range(inputs.steps // copies):
            _, _, terminated, truncated, _ = env.step(env.action_space.sample())
            if not vector and (terminated or truncated):
                env.reset()
        return env.log

    return run


def checkpoint(inputs):
    from stable_baselines3 import PPO

    model = PPO("MlpPolicy", "CartPole-v1", n_steps=256, n_epochs=1, seed=0, device="cpu")
    model.save(inputs.folder / "saved" / "rl_model_1_steps")
    return model


def loading_checkpoints(inputs):
    checkpoint(inputs)
    return partial(opegym.load_checkpoints, inputs.folder / "saved")


def loading_policy(inputs):
    opegym.improve(inputs.of("random-mdp").log).policy.save(inputs.folder / "policy.json")
    return partial(opegym.load_policy, inputs.folder / "policy.json")


def exporting(inputs):
    os.environ["MINARI_DATASETS_PATH"] = str(inputs.folder)
    return partial(opegym.to_minari, inputs.of("maintenance").log, "suite/log-v0")


def choosing(inputs):
    learner = opegym.OFUL(features=10, arms=5, constraints="none")
    contexts = np.random.default_rng(inputs.seed).normal(size=(inputs.steps, 10))
    return lambda: [learner.update(x, learner.choose(x), reward=x[0]) for x in contexts]


def running_oful(inputs):
    env = gym.make("Confounded-Bandit-v0")
    log = opegym.collect(env, "behavior", inputs.steps, seed=inputs.seed)
    return partial(opegym.run_oful, log, env, rounds=inputs.steps // 10, behavior="behavior")


class PerDecision(opegym.Estimator):
    premises = (opegym.Premise.KNOWN_PROPENSITIES, opegym.Premise.OVERLAP)

    def estimate(self, data, nuisances):
        def returns(batch):
            weighted = nuisances.cumulative_ratio(batch) * batch.log.reward
            return batch.discounted_sums(weighted, nuisances.gamma)

        return data.mean(returns)


#: From the inputs, each entry makes the call that is timed.
EXPORTS = {
    "evaluate": on_log("evaluate", "target"),
    "compare": on_log("compare", "targets"),
    "improve": on_log("improve"),
    "cross_validate": lambda x: partial(opegym.cross_validate, x.log, lambda part: x.target),
    "Shift": lambda x: partial(
        opegym.evaluate, x.of("random-mdp").log, opegym.Shift(lambda a, o: np.minimum(a, 1))
    ),
    "return_distribution": on_log("return_distribution", "target"),
    "observation_table": on_log("observation_table", "target", problem="random-mdp"),
    "exploration": on_log("exploration", "target", problem="nonstationary"),
    "fit_latent": on_log("fit_latent", problem="random-pomdp-expert"),
    "fit_simulator": on_log("fit_simulator", problem="cartpole"),
    "report": lambda x: partial(lambda log: opegym.report(log, x.target).html, x.log),
    "episodes_needed": lambda x: partial(
        opegym.episodes_needed, opegym.evaluate(x.log, x.target), width=0.01
    ),
    "plot_checkpoints": lambda x: partial(
        opegym.plot_checkpoints,
        opegym.compare(x.log, {f"run_{n}_steps": y for n, y in enumerate(x.targets.values())}),
    ),
    "TargetRows": lambda x: opegym.TargetRows(x.log, x.target).probabilities,
    "true_value": lambda x: partial(opegym.true_value, x.env, x.target),
    "collect": lambda x: partial(opegym.collect, x.env, x.target, x.problem.episodes),
    "read_log": lambda x: partial(opegym.read_log, x.path),
    "scan_log": lambda x: partial(
        lambda path: opegym.evaluate(opegym.scan_log(path), x.target), x.path
    ),
    "Log": lambda x: partial(x.log.save, x.folder / "saved.parquet"),
    "load_policy": loading_policy,
    "to_minari": exporting,
    "from_minari": lambda x: partial(opegym.from_minari, exporting(x)()),
    "from_sb3": lambda x: partial(opegym.from_sb3, checkpoint(x)),
    "load_checkpoints": loading_checkpoints,
    "RecordCallback": lambda x: partial(checkpoint(x).learn, x.steps // 4, opegym.RecordCallback()),
    "RecordTrajectories": recording,
    "RecordVectorTrajectories": partial(recording, vector=True),
    "DelayAction": wrapping("DelayAction"),
    "DriftParameters": wrapping("DriftParameters", {"fix_cost": (1, 3)}),
    "HideState": lambda x: x.collecting(opegym.HideState(gym.make("CartPole-v1"), show=[0, 2])),
    "StatePolicy": lambda x: x.collecting(agent=opegym.StatePolicy([[1, 0], [0, 1]])),
    "SARSA": learning("SARSA"),
    "UCBVI": learning("UCBVI"),
    "OFUL": choosing,
    "run_oful": running_oful,
    "check_estimator": lambda x: partial(opegym.check_estimator, PerDecision()),
    "benchmark_problems": lambda x: opegym.benchmark_problems,
    "Problem": lambda x: x.problem.log,
    "benchmark": lambda x: partial(
        opegym.benchmark, {"ours": "auto"}, x.problem, replications=1, workers=1
    ),
    "study": lambda x: partial(
        opegym.study, "fixed-loggers", replications=x.steps // 1000, workers=1
    ),
}
#: Results, declarations and base classes. The entries above make them or take them.
NO_WORK = """
    ActionFeatures Budget CurvePoint
    BanditRun BasePolicy Batch BenchmarkResult Box Check Comparison Dataset EpisodesNeeded Estimate
    Estimator Exploration Finite Gap Group GuardrailResult History Improvement Interval LatentFit
    LearnedPolicy Learner LogInfo NotApplicableError Notice Nuisances OpegymError Policy Premise
    Product Report ReturnDistribution Score ScoredRule ShardedLog Simulator StudyResult TabularModel
    TrueValue
"""
COMMANDS = {
    "demo": "--episodes {episodes}",
    "collect": "Maintenance-POMDP-v0 --episodes {episodes} -o collected.parquet",
    "inspect": "log.parquet",
    "evaluate": "log.parquet --policy uniform --report report.html",
    "compare": "log.parquet --policy uniform --policy 1",
    "improve": "log.parquet",
    "oful": "bandit.parquet --behavior behavior --rounds {episodes}",
    "benchmark": "--problem {problem} --replications 1 --workers 1",
    "study": "fixed-loggers --replications {replications} --workers 1",
}


def require_entries():
    exported = {*opegym.__all__, "RecordCallback"}
    unmatched = (exported ^ {*EXPORTS, *NO_WORK.split()}) | (_COMMANDS.keys() ^ COMMANDS.keys())
    if unmatched:
        raise SystemExit(f"Give each export and command one entry: {', '.join(sorted(unmatched))}.")


def prepare(name, *given):
    getattr(opegym, name)
    call = EXPORTS[name](Inputs(*given))

    def answer():
        try:
            call()
        except opegym.NotApplicableError:
            return "refused"

    return name, answer


def command_seconds(name, problem, steps, seed, folder):
    Inputs(problem, steps, seed, folder).path  # noqa: B018
    bandit = opegym.collect(gym.make("Confounded-Bandit-v0"), "behavior", steps, seed=seed)
    bandit.save(Path(folder, "bandit.parquet"))
    flags = COMMANDS[name].format(episodes=steps // 12, problem=problem, replications=steps // 1000)
    return process_seconds(["-m", "opegym", name, *flags.split()], cwd=folder)


def slowest_first(names, seed):
    rng, unit, rows = np.random.default_rng(seed), import_seconds(), []
    for name in [*EXPORTS, *(f"opegym {name}" for name in COMMANDS)]:
        problem, cells = str(rng.choice(list(opegym.benchmark_problems()))), []
        if names and name.removeprefix("opegym ") not in names:
            continue
        for steps in STEPS.values():
            with tempfile.TemporaryDirectory() as folder:
                given = (problem, steps, seed, folder)
                if name in EXPORTS:
                    _, seconds, note, _ = first_call(partial(prepare, name, *given), LIMIT * unit)
                else:
                    seconds, note = command_seconds(name.removeprefix("opegym "), *given), ""
            cells.append(seconds / unit)
        rows.append((max(cells), f"{name:<26}{cells[0]:7.2f}{cells[1]:7.2f}  {problem} {note}"))
        print(rows[-1][1], file=sys.stderr, flush=True)  # The sorted list is long in coming.
    print(f"Seed {seed}. The steps are {STEPS}, and a call is stopped at {LIMIT} imports.")
    print(*(row for _, row in sorted(rows, reverse=True)), sep="\n")


def waits(flags, folder):
    """Return the median ratios of `evaluate` with an empty compilation cache, and of a second run."""
    command, ratios = ["-m", "opegym", "evaluate", *flags.split(), "--policy", "uniform"], []
    # Both sides keep their bytecode, as installed packages do. The first turn only writes it.
    settings = os.environ | {"PYTHONPYCACHEPREFIX": "bytecode", "PYTHONDONTWRITEBYTECODE": ""}
    for _ in range(4):
        with tempfile.TemporaryDirectory() as cache:
            run = partial(process_seconds, cwd=folder, env=settings | {"NUMBA_CACHE_DIR": cache})
            first, imports, second = map(run, (command, IMPORTS, command))
        ratios.append((first / imports, second / imports))
    return map(statistics.median, zip(*ratios[1:], strict=True))


def after_installing(open_bandit):
    with tempfile.TemporaryDirectory() as folder:
        for env, logger in [
            ("Nonstationary-MDP-v0", "uniform"),
            ("Maintenance-POMDP-v0", "expert"),
        ]:
            opegym.collect(gym.make(env), logger, 500, seed=0).save(f"{folder}/{logger}.parquet")
        draw_table(Size(500, features=3, actions=2)).to_csv(f"{folder}/features.csv", index=False)
        for flags in ("uniform.parquet", "expert.parquet", "features.csv --observation x0,x1,x2"):
            first, second = waits(flags, folder)
            report(f"evaluate {flags}, first run", first, 2, at_most=True)
            report(f"evaluate {flags}, second run", second, 1.3, at_most=True)
        for path in open_bandit.resolve().glob("thompson_*.csv") if open_bandit else ():
            Path(folder, path.name).symlink_to(path)
            first, _ = waits(f"{path.name} {OPEN_BANDIT_FLAGS}", folder)
            report(f"evaluate Open Bandit's {path.name}, first run", first, 2.5, at_most=True)


def main(names=(), seed=None, open_bandit=None):
    require_entries()
    slowest_first(names, int(np.random.default_rng().integers(10**6)) if seed is None else seed)
    if open_bandit or not names:
        after_installing(open_bandit)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--seed", type=int, help="by default, a fresh one")
    parser.add_argument("--open-bandit", type=Path, help="a folder with Open Bandit's logs")
    main(**vars(parser.parse_args()))
