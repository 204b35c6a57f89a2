"""Requests that are too large, episodes that do not end, and what `info` reports."""

import os
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pixels  # noqa: F401
import psutil
import pytest
from gymnasium.envs.registration import EnvSpec
from helpers import KEY_TO_DOOR, TINY, Throttle

import loopdt
from loopdt import InputError, LoopdtWarning
from loopdt.specs import memory


class Reporter(Throttle):
    """Returns `infos[t]` at step t."""

    def __init__(self, infos=({}, {}, {})):
        super().__init__(len(infos))
        self.infos = infos

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, self.infos[self.timestep - 1]


@pytest.fixture
def register(monkeypatch):
    def register_env(make_env):
        monkeypatch.setitem(gymnasium.registry, "Custom-v0", EnvSpec("Custom-v0", make_env))
        return "Custom-v0"

    return register_env


@pytest.fixture(scope="module")
def policy():
    return loopdt.train(loopdt.collect("Throttle-v0", episodes=4), **TINY)


@pytest.fixture
def _limit_memory(monkeypatch):
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 10**8)


@pytest.mark.parametrize(
    ("key", "values", "expected"),
    [
        ("success", [False, True, False], 1),
        ("success", [np.False_, np.False_, np.True_], 1),
        ("success", [0.0, np.ones(1), 0.0], 1),
        ("success", [False, False, False], 0),
        ("success", [None, {"door": True}, np.ones(2)], None),
        ("is_success", [False, True, False], 0),
        ("is_success", [False, False, np.float32(1)], 1),
    ],
)
def test_success_counts_at_any_step_and_is_success_at_the_last(
    policy, register, key, values, expected
):
    env = register(lambda: Reporter([{key: value} for value in values]))
    assert loopdt.evaluate(policy, env, episodes=2).results[0].success_rate == expected


def test_is_success_takes_precedence(policy, register):
    env = register(lambda: Reporter([{"success": True, "is_success": False}]))
    assert loopdt.evaluate(policy, env, episodes=2).results[0].success_rate == 0


def test_success_does_not_carry_over_to_a_later_episode(policy, register):
    class EvenSeeds(Reporter):
        def reset(self, *, seed=None, options=None):
            self.infos = {"success": seed % 2 == 0}, {"success": False}, {}
            return super().reset(seed=seed)

    result = loopdt.evaluate(policy, register(EvenSeeds), episodes=300).results[0]
    assert result.success_rate == np.mean(np.array(result.seeds) % 2 == 0)


@pytest.mark.usefixtures("_limit_memory")
@pytest.mark.parametrize(
    ("env", "arguments", "cause"),
    [
        (KEY_TO_DOOR, ['--env-kwargs={"phase_length": 1000000000}'], "phase_length=1000000000"),
        (KEY_TO_DOOR, ['--env-kwargs={"phase_length": 30000}'], "90,000,000 steps"),
        (KEY_TO_DOOR, ["--episodes=10000000"], "episodes=10,000,000"),
        ("CartPole-v1", ["--steps=100000000"], "100,000,000 steps"),
        # Only the measured episode length shows that these do not fit.
        ("Pendulum-v1", ["--episodes=100000"], "20,000,000 steps"),
        ("Pendulum-v1", ["--episodes=100000", "--policy=numpy:mean"], "20,000,000 steps"),
    ],
)
def test_oversized_collection_is_refused_and_can_be_retried(cli, env, arguments, cause):
    outcome = cli("collect", env, "--out=data", *arguments)
    assert (outcome.status, cause in outcome.err) == (2, True), outcome.err
    assert cli("collect", env, "--out=data", "--episodes=2").status == 0


@pytest.mark.usefixtures("_limit_memory")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"env_kwargs": {"phase_length": 10**9}}, "phase_length=1000000000"),
        ({"episodes": 10**7}, "episodes.*got 10000000"),
        ({"episodes": 10**5, "sweep": True}, "episodes=100,000 at 7 target"),
    ],
)
def test_oversized_evaluation_is_refused(untrained, options, cause):
    with pytest.raises(InputError, match=cause):
        loopdt.evaluate(untrained, **options)


@pytest.mark.parametrize("agent", ["random", lambda observation: 20])
def test_long_episode_without_a_step_limit_warns_and_logs_progress(caplog, agent):
    with pytest.warns(LoopdtWarning, match="no step limit.*max_episode_steps") as caught:
        loopdt.collect("Throttle-v0", episodes=1, policy=agent, env_kwargs={"length": 10_001})
    assert sum(warning.category is LoopdtWarning for warning in caught) == 1
    assert "Step 10,000 of at most 100,000: 1 episode(s) running, 0 finished." in caplog.messages


@pytest.mark.filterwarnings("error::loopdt.LoopdtWarning")
@pytest.mark.parametrize("kwargs", [{"length": 1000}, {"length": 9999, "max_episode_steps": 1100}])
def test_short_or_limited_episodes_do_not_warn(kwargs):
    loopdt.collect("Throttle-v0", episodes=1, env_kwargs=kwargs)


def test_legacy_atari_id_works_without_an_earlier_import(tmp_path):
    pytest.importorskip("ale_py")
    command = [sys.executable, "-m", "loopdt", "collect", "PongNoFrameskip-v4", "--episodes=1"]
    command += ['--env-kwargs={"max_episode_steps": 3}', f"--out={tmp_path / 'data'}"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, "Use ALE/Pong-v5" in process.stderr) == (0, True), process.stderr


@pytest.mark.parametrize("env", ["PongDeterministic-v4", "Pong-ramNoFrameskip-v0"])
def test_removed_atari_id_names_the_current_one(env):
    with pytest.raises(InputError, match="Use ALE/Pong-v5"):
        loopdt.collect(env)


@pytest.mark.skipif(sys.platform == "darwin", reason="psutil cannot list memory maps")
@pytest.mark.parametrize("options", [{"episodes": 6}, {"steps": 22}])
def test_no_file_is_open_or_mapped_when_the_output_is_renamed(tmp_path, monkeypatch, options):
    files_in_use = []

    def wrap_rename(rename):
        def record_and_rename(source, *arguments, **keywords):
            if Path(source).is_dir():
                process = psutil.Process()
                paths = [file.path for file in process.open_files() + process.memory_maps()]
                files_in_use.append([path for path in paths if Path(path).is_relative_to(source)])
            return rename(source, *arguments, **keywords)

        return record_and_rename

    for name in "rename", "replace":
        monkeypatch.setattr(os, name, wrap_rename(getattr(os, name)))
    episodes = loopdt.collect("Drift-v0", out=tmp_path / "data", **options)
    assert files_in_use == [[]]
    assert not episodes.observations.flags.owndata
    assert episodes.fingerprint == loopdt.collect("Drift-v0", **options).fingerprint
    assert episodes.fingerprint == loopdt.load_episodes(tmp_path / "data").fingerprint
