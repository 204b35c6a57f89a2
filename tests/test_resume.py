"""Whatever stops a run, repeating its command ends where an unbroken run does."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
from helpers import TINY, contents, flags, metrics_of, noise, same_weights

import loopdt
from loopdt import DivergenceError, InputError, LoopdtWarning, Policy
from loopdt.training.learner import TransformerLearner

# Dropout is on, and the first checkpoint falls inside the warm-up.
SETTINGS = TINY | {
    "loops": 2,
    "steps": 9,
    "warmup_steps": 5,
    "dropout": 0.1,
    "checkpoint_every": 3,
    "log_every": 2,
}


def assert_same_run(run, unbroken):
    name = "policy.safetensors"
    assert (run / name).read_bytes() == (unbroken / name).read_bytes()
    assert metrics_of(run) == metrics_of(unbroken)
    assert {path.name for path in run.iterdir()} == {path.name for path in unbroken.iterdir()}


def stop_at(last):
    def on_step(step, _):
        if step == last:
            raise KeyboardInterrupt

    return on_step


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"precision": "bfloat16"},
        {"windows": "epochs", "balance_returns": False},
        {"method": "guided", "hidden_width": 8, "next_state_head": True},
    ],
)
def test_a_run_resumes_from_its_state_around_every_write(tmp_path, monkeypatch, small_play, more):
    """Copies the folder before and after each rename and each step: all that a kill can leave."""
    settings, unbroken, copies = SETTINGS | more | {"rollouts": 2}, tmp_path / "unbroken", []

    def copy(*_):
        copies.append(shutil.copytree(unbroken, tmp_path / str(len(copies))))

    def replace(*paths, real=os.replace):
        copy()
        real(*paths)
        copy()

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        loopdt.train(small_play, unbroken, **settings, on_step=copy)
    assert len(copies) > 20
    for run in copies:
        loopdt.train(small_play, run, **settings)
        assert_same_run(run, unbroken)


def test_real_kills_and_ctrl_c_lose_nothing(tmp_path, small_play):
    small_play.save(tmp_path / "data")
    settings, run = SETTINGS | {"steps": 300, "checkpoint_every": 7}, tmp_path / "run"
    loopdt.train(small_play, tmp_path / "unbroken", **settings)
    command = [sys.executable, "-m", "loopdt", "train", tmp_path / "data", "--out", run]
    command += flags(settings)
    for stop, status, delay in [
        (signal.SIGKILL, -signal.SIGKILL, 0.013),
        (signal.SIGINT, 130, 0.041),
        (signal.SIGTERM, -signal.SIGTERM, 0.027),
    ]:
        with subprocess.Popen(
            command,
            stderr=subprocess.PIPE,
            text=True,
            # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            next(line for line in process.stderr if line.startswith("step "))
            time.sleep(delay)
            process.send_signal(stop)
            assert "Traceback" not in process.stderr.read()
        assert process.returncode == status
        assert 0 < Policy.load(run).info.steps_trained < 300
    subprocess.run(command, check=True, capture_output=True)
    assert_same_run(run, tmp_path / "unbroken")


@pytest.mark.parametrize("room", [0.5, 0.001], ids=["in a checkpoint", "in the run's record"])
def test_a_full_disk_damages_nothing(tmp_path, room):
    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    loopdt.train(noise(), unbroken, **SETTINGS)
    size = int(room * (unbroken / "checkpoint.safetensors").stat().st_size)
    with pytest.raises(KeyboardInterrupt):
        loopdt.train(noise(), run, **SETTINGS, on_step=stop_at(4))
    # Past this limit the kernel cuts a write short and then fails it, as a full disk does.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
            loopdt.train(noise(), run, **SETTINGS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Policy.load(run).info.steps_trained == 3
    loopdt.train(noise(), run, **SETTINGS)
    assert_same_run(run, unbroken)


@pytest.mark.parametrize("poisoned_step", [5, 6], ids=["between checkpoints", "just before one"])
def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(
    tmp_path, monkeypatch, poisoned_step
):
    def update(learner, step, real=TransformerLearner.update):
        metrics = real(learner, step)
        if step + 1 == poisoned_step:
            learner.policy.network.action_head.bias.data[0] = float("nan")
        return metrics

    with pytest.raises(KeyboardInterrupt):
        loopdt.train(noise(), tmp_path / "good", **SETTINGS, on_step=stop_at(3))
    monkeypatch.setattr(TransformerLearner, "update", update)
    with pytest.raises(DivergenceError, match=r"step 6: .* not finite.*step 3 is kept"):
        loopdt.train(noise(), tmp_path / "run", **SETTINGS)
    assert same_weights(Policy.load(tmp_path / "run"), Policy.load(tmp_path / "good"))


def test_an_environment_that_fails_costs_no_training(tmp_path):
    episodes, settings = loopdt.collect("Throttle-v0", episodes=5), SETTINGS | {"rollouts": 2}
    with pytest.raises(InputError, match="The environment gave a NaN"):
        loopdt.train(episodes, tmp_path, env_kwargs={"broken": True}, **settings)
    assert Policy.load(tmp_path).info.steps_trained == 5


def test_an_unfinished_policy_says_so(tmp_path, small_play):
    with pytest.raises(KeyboardInterrupt):
        loopdt.train(small_play, tmp_path, **SETTINGS, on_step=stop_at(4))
    with pytest.warns(LoopdtWarning, match="3 of its 9 training steps"):
        loopdt.evaluate(tmp_path)


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "run.json"])
def test_a_damaged_run_is_refused_and_left_as_it_is(tmp_path, name):
    loopdt.train(noise(), tmp_path, **SETTINGS)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    before = contents(tmp_path)
    with pytest.raises(InputError, match=f"{name} is damaged"):
        loopdt.train(noise(), tmp_path, **SETTINGS)
    assert contents(tmp_path) == before
