"""opegym installs beside libraries that pin old versions, and runs the README's example there."""

import re
import subprocess
import tempfile
import textwrap
from pathlib import Path

import peers

ROOT = Path(__file__).resolve().parents[1]
# What a user of each peer imports. It must still work once opegym is there.
IMPORTS = {"d3rlpy": "d3rlpy", "scope-rl": "scope_rl.ope"}
SHARED = ["gymnasium", "numpy", "pandas", "scikit-learn", "scipy"]


def output_of(python, *arguments, cwd):
    """Run Python in isolation, so that it sees only what its environment has installed."""
    done = subprocess.run([python, "-I", *arguments], capture_output=True, text=True, cwd=cwd)
    if done.returncode:
        raise AssertionError(f"python {arguments[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def versions(python, folder):
    listed = output_of(python, "-m", "pip", "list", "--format=freeze", cwd=folder)
    return dict(line.split("==") for line in listed.lower().splitlines())


def check_beside(peer, folder):
    if (python := peers.install(peer, folder / "venv")) is None:
        return
    before = versions(python, folder)
    output_of(python, "-m", "pip", "install", ROOT, cwd=folder)
    output_of(python, "-m", "pip", "check", cwd=folder)
    example = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S))
    printed = output_of(python, "-c", f"import {IMPORTS[peer]}\n{example}", cwd=folder)
    after = versions(python, folder)
    changed = [
        f"{name} {old} to {after[name]}" for name, old in before.items() if after[name] != old
    ]
    print(f"Beside {peer} {after[peer]}, pip check passes and the example runs.")
    print("    with", ", ".join(f"{name} {after[name]}" for name in SHARED))
    print("    installing opegym changed:", ", ".join(changed) or "nothing")
    print(textwrap.indent(printed, "    "), flush=True)


def main():
    for peer in IMPORTS:
        with tempfile.TemporaryDirectory() as folder:
            check_beside(peer, Path(folder))


if __name__ == "__main__":
    main()
