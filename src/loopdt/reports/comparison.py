"""The arms of a study on one data set, side by side."""

from collections.abc import Callable
from typing import Any, Self

from loopdt.files import reading
from loopdt.reports.estimates import Estimate, Metric
from loopdt.reports.panels import Series
from loopdt.runs.record import differences
from loopdt.specs.errors import InputError
from loopdt.studies.folder import StudyFolder

Result = dict[str, Any]
Keys = tuple[str, ...]


class Comparison:
    """`results[arm][seed]` holds the finished runs. An arm with none is left out."""

    def __init__(self, folder: StudyFolder, data: str) -> None:
        plan = folder.plan
        self.name, self.source, self.baseline = data, plan.data[data], plan.baseline
        self.seeds = list(plan.seeds_on(data))
        self.first_evaluation = next(iter(plan.evaluations))
        self._positions = {arm: position for position, arm in enumerate(plan.arms)}
        self._first: dict[tuple[int, int | None, str | None], Result] = {}
        self.results: dict[str, dict[int, Result]] = {}
        for cell in plan.cells():
            if cell.data == data and (result := folder.result(cell)):
                with reading(folder.result_file(cell), "Remove it, and repeat the study."):
                    self._add(cell.arm, cell.seed, result)

    @classmethod
    def all_in(cls, folder: StudyFolder) -> list[Self]:
        return [each for data in folder.plan.data if (each := cls(folder, data)).results]

    def runs(self) -> list[Result]:
        return [result for by_seed in self.results.values() for result in by_seed.values()]

    def estimate(self, arm: str, path: Keys, metric: Metric) -> Estimate:
        """The figure at `path` in each of an arm's results that has one."""
        values = {
            seed: value
            for seed, result in self.results.get(arm, {}).items()
            if (value := metric.read(follow(result, path))) is not None
        }
        return Estimate(values, metric.style)

    def row(self, arm: str, path: Keys, metric: Metric) -> dict[str, str]:
        """A table's cells for an arm: each seed, the mean, and the difference from the baseline."""
        own, baseline = (self.estimate(name, path, metric) for name in (arm, self.baseline))
        return {
            "Arm": arm,
            f"Seeds {', '.join(map(str, self.seeds))}": own.each(self.seeds),
            "Mean": str(own),
            f"Minus {self.baseline}": "" if arm == self.baseline else str(own - baseline),
        }

    def entries(self, path: Keys, order: Callable[[str], Any] | None = None) -> dict[str, Any]:
        """All that any run has at `path`."""
        found = {key: each for run in self.runs() for key, each in follow(run, path).items()}
        return {key: found[key] for key in sorted(found, key=order)}

    def parameters(self, arm: str) -> str:
        """A count that is sized from the data can differ between seeds."""
        counts = sorted({run["parameters"] for run in self.results[arm].values()})
        return " or ".join(f"{count:,}" for count in counts)

    def series(self, arm: str) -> Series:
        stacked = next(iter(self.results[arm].values()))["settings"].get("loops") == 1
        return Series(arm, self._positions[arm], dashed=stacked)

    def _add(self, arm: str, seed: int, result: Result) -> None:
        """Result files can be copied between folders, so they are checked against each other."""
        data_seed = seed if self.source.seed == "run" else None
        # Each format version has its own rules for fingerprints and default settings.
        first_on_data = self._first.setdefault((result["version"], data_seed, None), result)
        first_of_arm = self._first.setdefault((result["version"], data_seed, arm), result)
        changes = differences(
            {**first_of_arm, "data": first_on_data["data"]},
            {
                **result,
                "settings": {**result["settings"], "seed": first_of_arm["settings"]["seed"]},
            },
        )
        if changes:
            raise InputError(
                f"On {self.name}, the result of {arm} with seed {seed} does not fit the others: "
                f"{changes}. Remove the result that does not belong."
            )
        for entry in result["evaluations"].values():
            if any(map(str.isdecimal, scores := entry["scores"])):
                scores[str(result["settings"]["loops"])] = scores["trained"]
        self.results.setdefault(arm, {})[seed] = result


def follow(record: Result, path: Keys) -> Result:
    for key in path:
        record = record.get(key, {})
    return record
