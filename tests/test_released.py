"""Everything that a release stored opens, acts as it did, and resumes."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import contents, metrics_of

import loopdt
from loopdt import InputError, Policy
from loopdt.runs.train import Run

RELEASED = Path(__file__).parents[2] / "shared" / "released" / "version-1"
if not RELEASED.is_dir():
    pytest.skip(f"the released files are not in {RELEASED}", allow_module_level=True)
EXPECTED = json.loads((RELEASED / "expected.json").read_text())


@pytest.fixture
def copy_released(tmp_path):
    def copy(name):
        destination = shutil.copytree(RELEASED / name, tmp_path / name)
        for path in [destination, *destination.rglob("*")]:
            path.chmod(0o755)
        return destination

    return copy


def load_dataset(run_name):
    return loopdt.load_episodes(RELEASED / "data" / EXPECTED["runs"][run_name]["data"])


def assert_expected_actions(policy, run_name):
    actor, episodes = policy.actor(), load_dataset(run_name)
    actions = [actor.act(observation, 0.25) for observation in episodes.observations[:14]]
    # The release itself does not give expected.json's actions for these frames. It gives the
    # logged ones, which that policy memorized.
    recorded = EXPECTED["runs"][run_name]["actions"]
    expected = episodes.actions[:14] if run_name == "pixels" else recorded
    np.testing.assert_allclose(actions, expected, atol=1e-5)


@pytest.mark.parametrize("name", EXPECTED["datasets"])
def test_dataset_opens_and_saves_again(name, tmp_path):
    episodes = loopdt.load_episodes(RELEASED / "data" / name)
    assert EXPECTED["datasets"][name] == pytest.approx(
        {
            "episodes": len(episodes),
            "steps": episodes.steps,
            "reward_sum": episodes.rewards.sum(),
            "observation_sum": episodes.observations.sum(dtype=np.float64),
        }
    )
    episodes.save(tmp_path / "copy")
    assert loopdt.load_episodes(tmp_path / "copy").fingerprint == episodes.fingerprint


@pytest.mark.filterwarnings("ignore::loopdt.LoopdtWarning")
@pytest.mark.parametrize("name", EXPECTED["runs"])
def test_run_acts_as_recorded_and_resumes(name, copy_released):
    run, expected = copy_released(f"runs/{name}"), EXPECTED["runs"][name]
    stored, stored_metrics, steps = Policy.load(run), metrics_of(run), []
    assert_expected_actions(stored, name)
    resumed = loopdt.train(
        load_dataset(name), run, on_step=lambda step, _: steps.append(step), **expected["settings"]
    )
    assert steps == (list(range(11, 21)) if expected["interrupted"] else [])
    assert resumed.info.steps_trained == 20
    assert resumed.info.target_return == stored.info.target_return
    assert metrics_of(run)[: len(stored_metrics)] == stored_metrics
    assert (Policy.load(run).fingerprint != stored.fingerprint) == expected["interrupted"]
    if not expected["interrupted"]:
        assert_expected_actions(Policy.load(run), name)


def test_run_refuses_other_data_or_settings(copy_released):
    run, episodes = copy_released("runs/dt"), load_dataset("dt")
    settings = EXPECTED["runs"]["dt"]["settings"]
    with pytest.raises(InputError, match="data was"):
        loopdt.train(replace(episodes, rewards=episodes.rewards + 1), run, **settings)
    with pytest.raises(InputError, match="steps was 20 and is now 30"):
        loopdt.train(episodes, run, **settings | {"steps": 30})


def test_run_keeps_a_default_that_is_now_derived_differently(copy_released):
    run = copy_released("runs/bc")
    record = json.loads((run / "run.json").read_text())
    record["settings"]["return_scale"] = 123.0
    (run / "run.json").write_text(json.dumps(record))
    prepared = Run.prepare(
        load_dataset("bc"), settings=EXPECTED["runs"]["bc"]["settings"], output_directory=run
    )
    assert prepared.config.scaling.return_scale == 123


def test_run_report_includes_its_stored_evaluation(copy_released):
    run = copy_released("runs/looped")
    loopdt.report(run)
    assert "KeyToDoor" in (run / "report" / "report.md").read_text()


def test_study_is_complete_and_resumes_a_run_without_a_result(copy_released):
    study = copy_released("study")
    before = contents(study / "results")
    assert loopdt.study(RELEASED / "study.toml", study, workers=1) == (2, 2, {})
    assert contents(study / "results") == before

    result_file = study / "results" / "doors_looped_seed-1.json"
    result_file.unlink()
    for _ in range(2):  # the second call must accept the result that the first one wrote
        assert loopdt.study(RELEASED / "study.toml", study, workers=1) == (2, 2, {})
    old, new = json.loads(before[result_file]), json.loads(result_file.read_text())
    assert new["policy_fingerprint"] == old["policy_fingerprint"]
    assert new["evaluations"] == old["evaluations"]

    shutil.rmtree(study / "runs" / "doors" / "looped" / "seed-1")
    result_file.unlink()
    assert loopdt.study(RELEASED / "study.toml", study, workers=1) == (2, 2, {})
    assert json.loads(result_file.read_text())["version"] == 2
    loopdt.report(study)
    assert (study / "report" / "report.md").exists()
