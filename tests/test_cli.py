import subprocess
import sys
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
from helpers import KEY_TO_DOOR, TINY, contents, flags, table

import loopdt
from loopdt.specs import errors


def test_collect_inspect_train_and_evaluate(cli):
    assert cli("collect", "helpers:Recall-v0", "--out", "data", "--episodes", 50).status == 0
    summary = cli("inspect", "data", "--json").json()
    assert (summary["episodes"], summary["steps"], summary["return_max"]) == (50, 300, 1)
    assert summary["return_mean"] == loopdt.load_episodes("data").returns.mean()

    training = cli("train", "data", "--out", "run", "--delayed-reward", "--json", *flags(TINY))
    policy = loopdt.Policy.load("run")
    assert (training.json()["steps"], training.json()["parameters"]) == (4, policy.parameter_count)
    assert training.json()["train_seconds"] > 0
    assert policy.info.delayed_reward
    assert "successes" in training.err

    default = cli("evaluate", "run", "--json")
    assert default.json()["results"][0]["returns"] == loopdt.evaluate(policy).results[0].returns
    assert "Target return 1, the best in the data" in default.err
    sweep = cli("evaluate", "run", "--target-return", 0, "-5", "--episodes", 7, "--json")
    for result, target in zip(sweep.json()["results"], [0, -5], strict=True):
        assert (result["target_return"], result["episodes"], result["steps"]) == (target, 7, 42)
        assert result["success_rate"] == result["return_mean"]
        assert "normalized_score" not in result
    assert "warning: The target return -5 is outside the data's range, 0 to 1" in sweep.err


def test_inspect_reports_an_unfinished_episode_and_an_inferred_space(cli):
    np.savez("log.npz", **table(discrete=True) | {"terminals": np.arange(16) == 4})
    shown = cli("inspect", "log.npz").out
    assert "1 unfinished" in shown
    assert "discrete, 0 to 2 (inferred" in shown
    assert "continuous" in cli("inspect", "log.npz", "--actions", "continuous").out


def test_inspect_shows_what_was_read_and_what_was_ignored(cli):
    Path("log.csv").write_text("ep,obs,action,reward,note\n0,1,0,1,a\n0,2,1,1,b\n1,3,1,5,c\n")
    shown = " ".join(cli("inspect", "log.csv").out.split())
    assert "observation: obs action: action reward: reward episode: ep ignored note" in shown
    assert f"2 1 {'#' * 40} 5 1 {'#' * 40}" in shown
    assert "ignored      note" in cli("train", "log.csv", "--out", "run", *flags(TINY)).err


def test_data_that_cannot_teach_is_called_so(cli, random_play):
    loopdt.collect("loopdt/KeyToDoor-4x4-v0", episodes=6000).save("scarce")
    random_play.save("enough")
    np.savez("flat.npz", **table() | {"rewards": np.zeros(16), "actions": np.ones(16)})
    scarce = cli("inspect", "scarce", "--json").json()
    verdict = f"cannot teach the task: only {scarce['successes']} of 6,000 episodes succeed"
    assert verdict in scarce["problems"][0]
    assert verdict in cli("train", "scarce", "--out", "run", *flags(TINY)).err
    assert "problem" not in cli("inspect", "enough").out
    assert "every reward is 0" in (flat := cli("inspect", "flat.npz").out)
    assert "action never changes" in flat


def test_the_demo_solves_every_layout_also_with_the_target_auto_and_can_be_repeated(cli):
    first = cli("demo")
    assert "64/64" in first.out
    assert matplotlib.image.imread("loopdt-demo/paths.png").std() > 0.05
    before = contents(Path("loopdt-demo"))
    assert cli("demo").out == first.out
    assert contents(Path("loopdt-demo")) == before
    assert "solved 64/64" in cli("evaluate", "loopdt-demo/run").out

    targets = "--target-return", "auto", 0, 1
    automatic = cli("evaluate", "loopdt-demo/run", *targets, "--json").json()["results"][0]
    assert (automatic["target_return"], automatic["success_rate"]) == ("auto", 1)
    assert cli("report", "loopdt-demo/run").status == 0


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train absent.npz", "absent.npz does not exist"),
        ("train nan.npz", "NaN at row 6, column 'rewards'"),
        ("train short.npz", "'rewards' has 15"),
        ("train empty.npz", "empty"),
        ("train .", "not a data set"),
        ("train good.npz --env CartPole-v1", "observations of shape (4,)"),
        ("train good.npz --env Pendulum-v1", "does not fit the data"),
        ("train good.npz --env Nothing-v0", "Cannot make the environment"),
        ("train good.npz --env absent:Id-v0", "No module named 'absent'"),
        ("train good.npz --preset paper", "Did you mean 'paper-gym'"),
        ("train good.npz --config typo.toml", "Did you mean 'learning_rate'"),
        ("train good.npz --config good.npz", "not a TOML file"),
        ("train good.npz --config absent.toml", "does not exist"),
        ("train good.npz --layers 3", "unknown arguments: --layers"),
        ("train good.npz --loops 0", "loops: input should be greater than or equal to 1"),
        ("train good.npz --steps many", "steps: input should be a valid integer"),
        ("train good.npz --heads 3", "must divide width"),
        ("train good.npz --learning-rate nan", "learning_rate"),
        ("train good.npz --device cuda:99", "no device cuda:99"),
        ("evaluate absent", "absent does not exist"),
        ("evaluate .", "not a run"),
        ("evaluate good.npz", "damaged"),
        (f"collect {KEY_TO_DOOR} --out good.npz", "already exists"),
        (f"collect {KEY_TO_DOOR} --out good.npz/data", "good.npz"),
        (f"collect {KEY_TO_DOOR} --out data --seed -1", "seed"),
        (f"collect {KEY_TO_DOOR} --out data --env-kwargs 3", "JSON object"),
        ("", "required"),
    ],
)
def test_a_mistake_exits_with_2_names_its_cause_and_writes_nothing(cli, command, cause):
    arrays = table()
    np.savez("good.npz", **arrays)
    np.savez("nan.npz", **arrays | {"rewards": np.where(np.arange(16) == 6, np.nan, 0)})
    np.savez("short.npz", **arrays | {"rewards": np.zeros(15)})
    np.savez("empty.npz", **{name: array[:0] for name, array in arrays.items()})
    Path("typo.toml").write_text("learning_rat = 0.1")
    before = contents(Path())
    status, out, err = cli(*command.split(), *["--out", "run"] * command.startswith("train"))
    assert (status, out) == (2, "")
    assert cause in err
    assert len(err.splitlines()) == 1
    assert contents(Path()) == before
    assert not Path("run").exists()


def test_a_rate_that_diverges_is_reported_without_a_traceback(cli):
    np.savez("log.npz", **table())
    status, _, err = cli("train", "log.npz", "--out", "run", "--learning-rate=1e30", *flags(TINY))
    assert status == 2
    assert "not finite" in err


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    status, _, err = cli("collect", "loopdt/Hopper-D4RL-v0", "--out", "data")
    assert status == 2
    assert "pip install '.[mujoco]'" in err


def test_collecting_and_inspecting_do_not_wait_for_torch(tmp_path):
    program = f"""
import sys
from loopdt.cli.main import main
main(["collect", "{KEY_TO_DOOR}", "--out", "data"])
main(["inspect", "data"])
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, capture_output=True)
