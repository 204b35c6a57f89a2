from dataclasses import replace

import numpy as np
import pytest
from helpers import KEY_TO_DOOR

import loopdt
from loopdt import InputError
from loopdt.baselines import online
from loopdt.data.summary import summarize
from loopdt.specs.d4rl import BODIES, normalized_score

HOPPER = "loopdt/Hopper-D4RL-v0"


@pytest.fixture(autouse=True)
def _short_rounds(monkeypatch):
    monkeypatch.setattr(online, "_ROUND_STEPS", 30)
    monkeypatch.setattr(online, "_BATCH_SIZE", 32)


def throttle(**options):
    return loopdt.collect("Throttle-v0", policy="sac", **options)


def test_sac_learns_as_it_plays_and_keeps_every_step():
    episodes = throttle(steps=600)
    assert episodes.steps == 600
    assert episodes.actions[:30].mean() == pytest.approx(20, abs=3)
    assert episodes.actions[-100:].mean() > 27
    np.testing.assert_array_equal(episodes.rewards, episodes.actions[:, 0])


def test_the_end_of_a_round_cuts_an_episode_only_in_a_d4rl_task():
    assert throttle(episodes=10).lengths.tolist() == [4] * 10
    pytest.importorskip("mujoco")
    episodes = loopdt.collect("loopdt/HalfCheetah-D4RL-v0", policy="sac", episodes=2)
    assert episodes.lengths.tolist() == [30, 30]
    assert episodes.truncated.all()
    assert episodes.final_observations[0].tolist() not in episodes.observations.tolist()


def test_a_resumed_collection_equals_an_unbroken_one(tmp_path):
    checkpoint, seen = tmp_path / "progress", []

    def stop(episodes):
        if episodes.steps == 256:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        throttle(steps=300, checkpoint=checkpoint, on_round=stop)
    with pytest.raises(InputError, match="with seed 0"):
        throttle(steps=300, checkpoint=checkpoint, seed=1)
    resumed = throttle(steps=300, checkpoint=checkpoint, on_round=lambda e: seen.append(e.steps))
    assert seen == [224, 256, 288, 320]
    whole = throttle(steps=300)
    assert resumed.fingerprint == whole.fingerprint != throttle(steps=300, seed=1).fingerprint
    np.testing.assert_array_equal(resumed.final_observations, whole.final_observations)


@pytest.fixture
def easy_hopper(monkeypatch):
    """A mean episode that SAC reaches within a few rounds."""
    pytest.importorskip("mujoco")
    body = BODIES[HOPPER]
    easy = body._replace(medium_replay=body.medium_replay._replace(mean_score=1.5))
    monkeypatch.setitem(BODIES, HOPPER, easy)
    return easy


def test_in_a_d4rl_task_it_stops_at_the_mean_episode_and_says_what_it_is(
    easy_hopper, cli, tmp_path
):
    # Even under D4RL's own name.
    name = "hopper-medium-replay-v2"
    status, out, _ = cli("collect", HOPPER, "--policy", "sac", "--out", name)
    assert status == 0
    assert "origin       regenerated with SAC" in out
    assert "D4RL medium-replay-v2: 402,000 steps, 2,040 episodes" in out
    assert [path.name for path in tmp_path.iterdir()] == [name]

    episodes = loopdt.load_episodes(name)
    ends = np.flatnonzero(episodes.offsets[1:] % 30 == 0)
    means = [episodes.returns[: end + 1].mean() for end in ends]
    *before, last = normalized_score(easy_hopper.reference_returns, np.array(means))
    assert max(before) < 1.5 <= last
    assert summarize(episodes)["beside_d4rl"]["regenerated"]["mean_score"] == pytest.approx(last)

    cli("train", name, "--steps", 2, "--rollouts", 0, "--out", "run")
    assert "(data: regenerated with SAC)" in cli("evaluate", "run", "--episodes", 2).out
    assert "This data is regenerated" in loopdt.report("run").read_text()
    loopdt.save_minari(episodes, "copy")
    assert loopdt.load_episodes("copy").origin == episodes.origin
    assert summarize(replace(episodes, origin=None))["beside_d4rl"] is None


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (KEY_TO_DOOR, {"steps": 9}, "needs continuous actions with bounds"),
        ("Pendulum-v1", {}, "Say when to stop"),
        ("Pendulum-v1", {"steps": 2_000_000}, "at most 1,000,000 steps"),
        ("Pendulum-v1", {"steps": 9, "success_rate": 0.5}, "whole buffer"),
    ],
)
def test_what_sac_cannot_do_is_refused(env, options, message):
    with pytest.raises(InputError, match=message):
        loopdt.collect(env, policy="sac", **options)
