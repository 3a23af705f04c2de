"""Print pip constraints that hold each dependency at its floor in pyproject.toml."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in requirements:
        if ">=" in requirement:
            print(re.sub(r"(\[.*\])?>=", "==", requirement))  # A constraint may name no extras.
