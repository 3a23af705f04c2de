"""Our "is" beside Vowpal Wabbit's IPS and Open Bandit Pipeline's IPW, on their own formats."""

import tempfile
from pathlib import Path

import numpy as np

import opegym
import peers

ROUNDS, ACTIONS = 10_000, 4


def examples(has_action_lines):
    """Yield Vowpal Wabbit's text for each round. With action lines, their number varies."""
    rng = np.random.default_rng(0)
    for _ in range(ROUNDS):
        count = rng.integers(2, ACTIONS + 1) if has_action_lines else ACTIONS
        age, chances = rng.normal(), rng.dirichlet(np.full(count, 5))
        action = rng.choice(count, p=chances)
        label = f"{action + 1}:{1 + age * (action - 1) + rng.normal():.4f}:{chances[action]:.4f}"
        context = f"|user age:{age:.4f} city:{rng.choice(['paris', 'rome'])}"
        offers = [f"{label if n == action else ''} |item i{n}" for n in range(count)]
        yield (
            "\n".join([f"shared {context}", *offers]) if has_action_lines else f"{label} {context}"
        )


def compare(what, log, target, theirs, tolerance):
    ours = opegym.evaluate(log, target, method="is").value
    peers.same(what, ours, theirs, tolerance)
    print(f"{what}, {log.steps:,} rounds: ours {ours:.10f}, theirs {theirs:.10f}")


def vowpal_wabbit(options, has_action_lines):
    texts = list(examples(has_action_lines))
    if found := peers.run("vowpalwabbit", "vowpal_ips", examples=texts, options=options):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "train.dat")
            path.write_text(("\n\n" if has_action_lines else "\n").join(texts))
            log = opegym.read_log(path)
        # Vowpal Wabbit computes in single precision.
        compare(f"vw {options}", log, np.eye(ACTIONS)[found["chosen"]], -found["cost"], 1e-6)


def open_bandit_pipeline(slots):
    if found := peers.run("obp", "bandit_feedback", slots=slots):
        feedback, target = found["feedback"], np.array(found["target"])
        rows = target[np.arange(len(target)), :, feedback["position"] or 0]
        compare(f"obp, positions: {slots}", opegym.read_log(feedback), rows, found["value"], 1e-9)


def main():
    vowpal_wabbit(f"--cb {ACTIONS}", has_action_lines=False)
    vowpal_wabbit("--cb_adf -q ui", has_action_lines=True)
    open_bandit_pipeline(slots=1)
    open_bandit_pipeline(slots=3)


if __name__ == "__main__":
    main()
