"""Run the benchmarks: `python benchmarks/run.py`, or name some of them.

Peers are installed from PyPI into `.peers/`, each in its own environment, and must give our numbers
before they are timed. Times are processor time on one thread.
"""

import argparse
import importlib
import os

NAMES = [
    "everything",
    "sweep",
    "estimators",
    "recording",
    "environments",
    "latent",
    "learners",
    "bandits",
    "scaling",
    "large_logs",
    "growth",
    "two_cores",
    "reading",
    "other_tools",
    "kills",
    "installs",
    "checkpoints",
    "simulator",
    "neural_fqe",
    "offline_rl",
    "training_logs",
    "hidden_training_logs",
    "classification",
    "effect",
    "many_items",
    "groups",
    "episodes_needed",
    "policy_trees",
    "leaderboard",
    "release",
    "exam",
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    names = parser.parse_args().names
    if unknown := set(names) - set(NAMES):
        parser.error(f"unknown benchmark {unknown.pop()!r}; choose from {', '.join(NAMES)}")
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    for name in names or NAMES:
        benchmark = importlib.import_module(name)
        print(f"\n{name}: {benchmark.__doc__}", flush=True)
        benchmark.main()


if __name__ == "__main__":
    main()
