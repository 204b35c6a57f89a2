"""Return against target, and studies that set baselines beside transformers."""

import numpy as np
import pytest
from helpers import TINY
from matplotlib.figure import Figure
from studies import results_in, write

import loopdt
from loopdt import InputError
from loopdt.reports.comparison import Comparison
from loopdt.reports.scores import Scores
from loopdt.studies.folder import StudyFolder

MIXED = """
seeds = [0, 1]
settings = { steps = 4, rollouts = 1, width = 16, hidden_width = 8 }
data.short = { env = "helpers:Throttle-v0", episodes = 30 }
data.long = { env = "helpers:Throttle-v0", episodes = 30, env_kwargs = { length = 6 } }
arms.transformer = { blocks = 1 }
arms.iql = { method = "iql", seeds = { long = [0] } }
evaluations.usual.episodes = 3
evaluations.sweep = { episodes = 3, sweep = true }
"""


def test_a_sweep_spans_the_data_and_a_fifth_more(cli, tmp_path):
    episodes = loopdt.collect("Throttle-v0", episodes=30)
    loopdt.train(episodes, "run", **TINY)
    outcome = cli("evaluate", "run", "--sweep", "--episodes", 2, "--json")
    worst, best = episodes.return_range
    targets = [each["target_return"] for each in outcome.json()["results"]]
    assert targets == pytest.approx(np.linspace(worst, best + (best - worst) / 5, 7))
    assert best in targets
    assert "warning" not in outcome.err
    assert (loopdt.report("run").parent / "against-target.png").exists()
    with pytest.raises(InputError, match="not both"):
        loopdt.evaluate("run", sweep=True, target_return=80)


def test_a_study_sets_a_baseline_beside_a_transformer(tmp_path, recwarn):
    status = loopdt.study(write(tmp_path, MIXED), tmp_path / "out", workers=1)
    assert status == (7, 7, {})
    assert not [each for each in recwarn if each.category is loopdt.LoopdtWarning]
    results = results_in(tmp_path / "out")
    assert "long_iql_seed-1.json" not in results
    assert list(results["short_iql_seed-1.json"]["evaluations"]) == ["usual"]
    own = results["short_transformer_seed-0.json"]
    usual, swept = (own["evaluations"][name]["scores"]["trained"] for name in ("usual", "sweep"))
    assert swept["return_mean"] == pytest.approx(usual["return_mean"])

    text = (loopdt.report(tmp_path / "out").parent / "report.md").read_text()
    row = text[text.index("| Arm | short | long |") :].splitlines()[3]
    single = results["long_iql_seed-0.json"]["evaluations"]["usual"]["scores"]["trained"]
    assert row.startswith("| iql |")
    assert row.endswith(f"| {single['return_mean']:.5g} (one seed) |")

    scores = Scores(Comparison(StudyFolder.read(tmp_path / "out"), "short"), "sweep")
    scores.sweep_panel()(axes := Figure().add_subplot())
    lines = {line.get_gid(): line for line in axes.lines}
    assert set(lines["best episode in the data"].get_ydata()) == {own["target_return"]}
    assert np.array_equal(*lines["return = target"].get_data())
    assert lines["transformer"].get_xdata().tolist() == [p["target_return"] for p in swept["sweep"]]
    assert "iql" not in lines
