import shutil
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from helpers import contents, noise, table
from studies import HEAD, SMALL, results_in, write

import loopdt
from loopdt.runs.config import with_defaults
from loopdt.runs.recipes import configure
from loopdt.studies import workers
from loopdt.studies.folder import StudyFolder
from loopdt.studies.plan import BUILT_IN, Cell, Plan

SAVED = Path(__file__).parents[1] / "benchmarks" / "results"


def test_a_result_is_what_train_and_evaluate_give(finished_study):
    results = results_in(finished_study)
    assert len(results) == 4
    result, run = results["rooms_loop_seed-1.json"], finished_study / "runs/rooms/loop/seed-1"
    episodes = loopdt.collect("loopdt/KeyToDoor-3x3-v0", episodes=100, success_rate=0.3)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        policy = loopdt.train(
            episodes, blocks=1, loops=2, width=16, context_length=4, steps=6, seed=1
        )
    finally:
        torch.set_num_threads(threads)
    assert result["policy_fingerprint"] == policy.fingerprint == loopdt.Policy.load(run).fingerprint
    scores = result["evaluations"]["layouts"]["scores"]
    for key, loops in ("trained", None), ("1", 1), ("auto", "auto"):
        expected = loopdt.evaluate(policy, loops=loops).results[0]
        assert scores[key]["success_rate"] == expected.success_rate
        assert scores[key].get("loops_mean") == expected.loops_mean
    stack = results["rooms_stack_seed-1.json"]
    assert list(stack["evaluations"]["layouts"]["scores"]) == ["trained"]


def test_a_finished_run_is_never_repeated_even_without_its_weights(finished_study, tmp_path):
    shutil.rmtree(finished_study / "runs")
    shutil.rmtree(finished_study / "data")
    before = contents(finished_study)
    assert loopdt.study(write(tmp_path, SMALL), finished_study) == (4, 4, {})
    assert contents(finished_study) == before


def test_a_study_gains_seeds_and_evaluations_without_training_again(finished_study, tmp_path):
    before, weights = results_in(finished_study, ()), contents(finished_study / "runs")
    grown = SMALL.replace("[0, 1]", "[0, 1, 2]") + "[evaluations.big]\nenv_kwargs.room_size = 4"
    assert loopdt.study(write(tmp_path, grown), finished_study, workers=1) == (6, 6, {})
    assert weights.items() <= contents(finished_study / "runs").items()
    for name, result in results_in(finished_study, ()).items():
        assert result["evaluations"].pop("big")["scores"]["trained"]["episodes"] == 64
        assert result == before.get(name, result)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("width = 16", "width = 32", "width was 16 and is now 32"),
        ("episodes = 100", "episodes = 101", "data was"),
        ("[evaluations.layouts]", "[evaluations.layouts]\nsample = true", "sample was False"),
    ],
)
def test_other_data_or_settings_are_refused(cli, finished_study, tmp_path, old, new, cause):
    before = contents(finished_study)
    status, _, err = cli("study", write(tmp_path, SMALL.replace(old, new)), "--out", finished_study)
    assert status == 2
    assert cause in err
    assert contents(finished_study) == before


def test_another_study_cannot_take_over_the_folder(finished_study, tmp_path):
    with pytest.raises(loopdt.InputError, match="another study"):
        loopdt.study(write(tmp_path, SMALL.replace("rooms", "halls"), "b.toml"), finished_study)


def test_scores_outlive_their_evaluation_and_never_mix_with_other_weights(finished_study, tmp_path):
    before = results_in(finished_study)
    (finished_study / "runs/rooms/loop/seed-0/checkpoint.safetensors").unlink()
    shutil.rmtree(finished_study / "runs/rooms/loop/seed-1")
    swapped = finished_study / "runs/rooms/stack"
    shutil.copy(swapped / "seed-0/policy.safetensors", swapped / "seed-1")
    status = loopdt.study(write(tmp_path, SMALL.replace("layouts", "renamed")), finished_study)
    assert list(status.failures) == [("rooms", "stack", 1)]
    for name, result in results_in(finished_study).items():
        kept = before[name]["evaluations"]["layouts"]
        assert (
            result["evaluations"]["layouts"] == kept == result["evaluations"].get("renamed", kept)
        )
    assert loopdt.study(write(tmp_path, SMALL), finished_study) == (4, 4, {})
    assert not list(finished_study.glob("failures/*"))


def test_training_again_keeps_what_else_is_in_the_runs_folder(finished_study, tmp_path):
    run = finished_study / "runs/rooms/loop/seed-0"
    for weights in run.glob("*.safetensors"):
        weights.unlink()
    (run / "notes.txt").write_text("mine")
    plan = write(tmp_path, SMALL + "[evaluations.more]")
    assert loopdt.study(plan, finished_study) == (4, 4, {})
    assert (run / "notes.txt").read_text() == "mine"


def test_a_setting_that_the_recipe_varies_between_arms_draws_a_warning(tmp_path):
    text = SMALL.replace("blocks = 1", "").replace("blocks = 2", "loops = 1")

    def stop(status, cell):
        raise KeyboardInterrupt

    with (
        pytest.warns(loopdt.LoopdtWarning, match="also differ in blocks"),
        pytest.raises(KeyboardInterrupt),
    ):
        loopdt.study(write(tmp_path, text), tmp_path / "out", on_change=stop)


def test_an_unfinished_run_with_other_settings_is_refused_too(finished_study, tmp_path):
    shutil.rmtree(finished_study / "results")
    with pytest.raises(loopdt.InputError, match="loops was 2 and is now 3"):
        loopdt.study(write(tmp_path, SMALL.replace("loops = 2", "loops = 3")), finished_study)


def test_a_users_log_needs_no_environment_and_may_not_change(cli, tmp_path):
    (folder := tmp_path / "project").mkdir()
    np.savez(folder / "log.npz", **table([6] * 30))
    text = "seeds = [0]\n[data.mine]\npath = 'log.npz'\n[arms.small]\nwidth = 8\nsteps = 2"
    plan = write(folder, text)
    assert cli("study", plan, "--out", "out", "--json").json()["finished"] == 1
    assert "held-out loss" in cli("study", plan, "--out", "out").out
    assert (
        "no environment"
        in cli("study", write(folder, text + "\n[evaluations.a]", "b.toml"), "--out", "b").err
    )
    np.savez(folder / "log.npz", **table([6] * 30, seed=1))
    assert "data was" in cli("study", plan, "--out", "out").err


def test_failed_runs_are_reported_and_tried_again_while_the_others_finish(
    cli, tmp_path, monkeypatch
):
    write(tmp_path, CRASHING_ENVIRONMENT, "crashing.py")
    (tmp_path / "broken").touch()
    monkeypatch.syspath_prepend(tmp_path)
    text = (
        HEAD.replace("[0, 1]", "[0]")
        + """
        [data.crashes]
        env = "crashing:Crashing-v0"
        episodes = 20
        [arms]
        good = {}
        diverges = { learning_rate = 1e30, data = ["rooms"] }
        """
    )
    command = "study", write(tmp_path, text), "--out", "out", "--workers", 1
    status, _, err = cli(*command)
    assert status == 1
    assert "2 of 3 runs failed" in err
    assert list(results_in(tmp_path / "out")) == ["rooms_good_seed-0.json"]
    page = Path("out/report/report.html").read_text()
    assert "not finite" in page
    assert "process died" in page

    (tmp_path / "broken").unlink()
    assert "DivergenceError" in Path("out/failures/rooms_diverges_seed-0.json").read_text()
    write(tmp_path, text.replace("1e30", "1e-3"))
    assert cli(*command, "--json").json()["finished"] == 3
    assert "Failed" not in Path("out/report/report.html").read_text()


CRASHING_ENVIRONMENT = """
import multiprocessing, os, pathlib
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

class Crashing(CartPoleEnv):
    def step(self, action):
        in_worker = multiprocessing.current_process().name != "MainProcess"
        if in_worker and pathlib.Path(__file__).with_name("broken").exists():
            os._exit(9)
        return super().step(action)

gymnasium.register("Crashing-v0", Crashing, max_episode_steps=5)
"""


def test_child_processes_do_not_import_from_the_working_directory(tmp_path):
    (working_directory := tmp_path / "received").mkdir()
    for module in ("cloudpickle", "loky", "multiprocessing"):
        write(working_directory, f"open('{module}.imported', 'w')", f"{module}.py")
    plan = write(tmp_path, HEAD.replace("[0, 1]", "[0]") + "[arms.only]")
    # A new interpreter, because each one starts its resource trackers only once.
    script = f"""
import os, loopdt
status = loopdt.study({str(plan)!r}, "out", workers=1)
assert status.finished == 1 and "PYTHONSAFEPATH" not in os.environ
"""
    command = [sys.executable, write(tmp_path, script, "script.py")]
    process = subprocess.run(command, cwd=working_directory, capture_output=True, text=True)
    assert not list(working_directory.glob("*.imported"))
    assert process.returncode == 0, process.stderr


def test_a_killed_study_resumes_to_the_same_results(tmp_path):
    plan = write(tmp_path, SMALL.replace("steps = 6", "steps = 60\ncheckpoint_every = 10"))
    killed = tmp_path / "killed"
    # A script with no main guard, as users write them.
    script = f"import loopdt; loopdt.study({str(plan)!r}, {str(killed)!r}, workers=1)"
    process = subprocess.Popen([sys.executable, write(tmp_path, script, "script.py")])
    while len(list(killed.glob("runs/*/*/*/checkpoint.safetensors"))) < 2:
        assert process.poll() is None
        time.sleep(0.005)
    children = psutil.Process(process.pid).children(recursive=True)
    with pytest.raises(loopdt.InputError, match="Another process"):
        loopdt.study(plan, killed)
    process.kill()
    process.wait()
    _, alive = psutil.wait_procs(children, timeout=3)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    assert 0 < len(results_in(killed)) < 4

    loopdt.study(plan, killed, workers=2)
    loopdt.study(plan, tmp_path / "whole", workers=2)
    assert results_in(killed) == results_in(tmp_path / "whole")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("seeds = [", "not a TOML file"),
        (HEAD, "arms: field required"),
        (SMALL.replace("seeds =", "seed ="), "Did you mean 'seeds'"),
        (SMALL.replace("[0, 1]", "[1, 1]"), "count twice"),
        (SMALL.replace("[0, 1]", str(list(range(6000)))), "10,000 runs"),
        (SMALL.replace("episodes", "epsiodes"), "data set 'rooms': Unknown key 'epsiodes'"),
        (SMALL.replace("episodes = 100", "path = 'log.csv'"), "not for a path"),
        (SMALL.replace("3x3", "9x9"), "data set 'rooms': Cannot make"),
        (SMALL.replace("loops = 2", "loop = 2"), "arm 'loop': Unknown setting 'loop'"),
        (SMALL.replace("loops = 2", "loops = 0"), "arm 'loop': Invalid setting: loops"),
        (SMALL.replace("loops = 2", "seed = 2"), "List seeds at the top"),
        (SMALL.replace("loops = 2", "preset = 'none'"), "Unknown preset"),
        (SMALL.replace("loops = 2", "data = ['halls']"), "Unknown data set 'halls'"),
        (SMALL.replace("loops = 2", "seeds = [1, 5]"), "seed 5, which the study lacks"),
        (SMALL.replace("stack =", "'Loop!' ="), "share a file name"),
        ("baseline = 'stak'\n" + SMALL, "Did you mean 'stack'"),
        ("title = 2027-01-01\n" + SMALL, "unquoted date"),
        (SMALL.replace("loops = 2", "gradient_clip = inf"), "inf"),
        (SMALL.replace(', "auto"]', "]\nmax_loops = 4"), 'list "auto"'),
        (
            SMALL.replace("loopdt/KeyToDoor-3x3", "Throttle").replace("success_rate", "#")
            + "sample = true",
            "Only discrete",
        ),
        (SMALL + "env = 'CartPole-v1'", "evaluation 'layouts'"),
        (SMALL + "max_loops = 0", "max_loops"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_in_the_file_is_named_before_any_run_starts(cli, tmp_path, text, cause):
    status, _, err = cli("study", write(tmp_path, text), "--out", "out")
    assert status == 2
    assert cause in err
    assert not Path("out/runs").exists()


def test_a_folder_of_other_files_is_left_alone(cli, tmp_path):
    status, _, err = cli("study", write(tmp_path, SMALL), "--out", tmp_path)
    assert (status, list(tmp_path.iterdir())) == (2, [tmp_path / "plan.toml"])
    assert "not a study to resume" in err
    assert "Did you mean 'key-chain'" in cli("study", "keychain", "--out", "out").err


@cache
def locomotion_sized(episodes, steps):
    """The recipe sizes a run from these two counts and the two longest episodes."""
    short, extra = divmod(steps - 2000, episodes - 2)
    return noise([1000] * 2 + [short + 1] * extra + [short] * (episodes - 2 - extra))


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_saved_results_of_a_built_in_study_are_from_todays_recipes(name, random_play):
    folder = StudyFolder.read(SAVED / name)
    plan, episodes, collected = folder.plan, random_play, cache(loopdt.collect)
    assert plan.table == Plan.read(BUILT_IN[name]).table
    for cell in plan.cells():
        result, chosen = folder.result(cell), plan.settings(cell)
        source = plan.data[cell.data]
        if source.policy == "sac":  # too slow to collect again
            episodes = locomotion_sized(result["data"]["episodes"], result["data"]["steps"])
            chosen["return_scale"] = result["settings"]["return_scale"]
        elif name == "key-to-door":
            episodes = collected(source.env, episodes=source.episodes, seed=cell.seed)
        config = configure(episodes, plan.arms[cell.arm].preset, chosen)
        assert with_defaults(result["settings"]) == with_defaults(config.settings())
        assert result["evaluations"].keys() == {
            key for key, trial in plan.evaluations.items() if config.takes_target or not trial.sweep
        }


def test_a_setting_can_differ_by_data_set():
    sources = {name: {"env": "loopdt/KeyToDoor-3x3-v0"} for name in ("a", "b", "c")}
    arms = {"one": {"steps": {"a": 3, "b": 4}, "width": 8}}
    plan = Plan({"seeds": [5], "data": sources, "arms": arms})
    assert list(map(plan.settings, plan.cells())) == [
        {"width": 8, "seed": 5} | own for own in ({"steps": 3}, {"steps": 4}, {})
    ]
    with pytest.raises(loopdt.InputError, match="data set 'd'"):
        Plan({"data": sources, "arms": {"one": {"steps": {"d": 3}}}})


def test_the_coverage_study_speaks_for_the_default_recipe():
    episodes = loopdt.collect("loopdt/KeyToDoor-4x4-v0", episodes=6000, success_rate=0.01)
    result = StudyFolder.read(SAVED / "coverage").result(Cell("1% successes", "balanced", 0))
    assert with_defaults(result["settings"]) == with_defaults(
        configure(episodes, None, {"return_head": False}).settings()  # the policy is the same
    )


def test_workers_spread_over_the_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert workers.choose_devices("auto", None) == ["cuda:0", "cuda:1"]
    assert workers.choose_devices("cuda", 3) == ["cuda:0", "cuda:1", "cuda:0"]
    assert workers.choose_devices("cuda:1", 2) == ["cuda:1", "cuda:1"]
    assert workers.choose_devices("cpu", 2) == ["cpu", "cpu"]


def test_the_target_auto_is_for_the_arms_that_can_use_it(tmp_path):
    arms = '[arms]\nplain = { return_head = false }\nguided = { method = "guided" }\n'
    auto = '[evaluations.auto]\ntarget_return = "auto"\n'
    head = HEAD.replace("[0, 1]", "[0]")
    with pytest.raises(loopdt.InputError, match="needs an arm with return_head"):
        loopdt.study(write(tmp_path, head + arms + auto), tmp_path / "out")
    loopdt.study(write(tmp_path, f"{head}{arms}headed = {{}}\n{auto}"), tmp_path / "out")
    results = results_in(tmp_path / "out").values()
    scored = {each["cell"]["arm"]: list(each["evaluations"]) for each in results}
    assert scored == {"plain": [], "guided": [], "headed": ["auto"]}
