import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]


def read_requirements():
    """The requirements that users install: the dependencies and every extra except `dev`."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if name != "dev"]
    return [Requirement(line) for lines in [project["dependencies"], *extras] for line in lines]


def read_pins(path):
    lines = (ROOT / path).read_text().splitlines()
    pairs = (line.split("==") for line in lines if line and not line.startswith("#"))
    return {canonicalize_name(name): Version(version) for name, version in pairs}


def get_lower_bound(requirement):
    bounds = [Version(bound.version) for bound in requirement.specifier if bound.operator == ">="]
    return max(bounds, default=None)


def test_lower_bounds_equal_the_tested_minimum_versions():
    lower_bounds = {
        (canonicalize_name(requirement.name), get_lower_bound(requirement))
        for requirement in read_requirements()
    }
    assert lower_bounds == set(read_pins(".ci/minimum-versions.txt").items())


def test_constraints_satisfy_the_requirements():
    pins = read_pins("constraints.txt")
    for requirement in read_requirements():
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier, requirement
