"""Prints each lower bound of pyproject.toml as a pin, for .ci/lowest."""

import tomllib
from pathlib import Path

# The tests pin torch and S3's clients themselves, and pip would have to compile llama.cpp.
NOT_CHECKED = {"torch", "s3", "gcs", "llama", "examples", "test", "lint"}

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
requirements = set(project["dependencies"])
for extra, its_requirements in project["optional-dependencies"].items():
    if extra not in NOT_CHECKED:
        requirements.update(its_requirements)
print(*sorted(requirement.replace(">=", "==") for requirement in requirements), sep="\n")
