"""Compares the package versions that a dataset declares with the installed ones."""

import sys
from collections.abc import Iterable
from importlib.metadata import PackageNotFoundError, version

from packaging.requirements import Requirement


def describe_unmet_requirements(requirements: Iterable[str]) -> str:
    """Lists each unmet PEP 508 requirement with its cause. Empty if all are met."""
    return ", ".join(
        f"{requirement} ({cause})"
        for requirement in requirements
        if (cause := _find_conflict(requirement))
    )


def _find_conflict(text: str) -> str | None:
    try:
        requirement = Requirement(text)
        if requirement.marker and not requirement.marker.evaluate():
            return None
        installed = version(requirement.name)
        is_met = requirement.specifier.contains(installed, prereleases=True)
    except PackageNotFoundError:
        # A source checkout is imported without metadata, so its version is unknown.
        return None if requirement.name.replace("-", "_") in sys.modules else "not installed"
    except ValueError:
        return "not a valid requirement"
    return None if is_met else f"{installed} is installed"
