import json
import re
import sys
import warnings
from dataclasses import replace

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from helpers import TINY, noise
from minari.data_collector import EpisodeBuffer

import loopdt
from loopdt import InputError, LoopdtWarning


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return tmp_path / "minari"


def stacked(values):
    if isinstance(values[0], dict):
        return {key: stacked([each[key] for each in values]) for key in values[0]}
    if isinstance(values[0], tuple):
        return tuple(map(np.array, zip(*values, strict=True)))
    return np.array(values)


def written_by_minari(env, name="tests/play-v0", **options):
    """Twelve random episodes, so that episode 10 must not sort before episode 2."""
    buffers, seen = [], []
    env.action_space.seed(0)
    for seed in range(12):
        observations, steps = [env.reset(seed=seed)[0]], []
        while not (steps and any(steps[-1][2:])):
            action = env.action_space.sample()
            observation, *outcome, _ = env.step(action)
            observations.append(observation)
            steps.append((action, *outcome))
        actions, *others = map(list, zip(*steps, strict=True))
        buffers.append(EpisodeBuffer(seed, None, None, stacked(observations), actions, *others))
        seen.append((observations, actions, others[0]))
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers(name, buffers, env=env, **options)
    return seen


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("env", ["CartPole-v1", "FrozenLake-v1", "Blackjack-v1", "Orders-v0"])
def test_what_minari_wrote_loads_by_id_and_by_folder(root, env, data_format):
    made = gymnasium.make(env)
    if env == "Orders-v0":
        made.unwrapped.spec.entry_point = "helpers:Orders"
    seen = written_by_minari(made, data_format=data_format)
    episodes = loopdt.load_episodes("tests/play-v0")
    flatten = episodes.layout.flatten
    np.testing.assert_array_equal(
        episodes.observations, [flatten(each) for own, _, _ in seen for each in own[:-1]]
    )
    np.testing.assert_array_equal(episodes.final_observations, [flatten(s[0][-1]) for s in seen])
    np.testing.assert_array_equal(episodes.actions, np.concatenate([s[1] for s in seen]))
    assert episodes.returns.tolist() == [sum(s[2]) for s in seen]
    expected_id = "helpers:Orders-v0" if env == "Orders-v0" else env
    assert (episodes.action_space, str(episodes.environment)) == (made.action_space, expected_id)
    assert episodes.layout == loopdt.collect(env, episodes=1).layout
    assert loopdt.load_episodes(root / "tests/play-v0/data").fingerprint == episodes.fingerprint


def test_the_environment_and_its_reference_scores_reach_the_evaluation():
    env = gymnasium.make("Pendulum-v1", g=5.0, max_episode_steps=7)
    written_by_minari(env, ref_min_score=-80.0, ref_max_score=-30.0)
    result = loopdt.evaluate(loopdt.train("tests/play-v0", **TINY), episodes=3)
    assert "'g': 5.0" in result.environment
    assert result.results[0].steps == 21
    assert result.results[0].normalized_score == pytest.approx(
        2 * (result.results[0].return_mean + 80)
    )


def test_a_wrapped_environment_is_not_mistaken_for_the_bare_one():
    written_by_minari(gymnasium.wrappers.ClipReward(gymnasium.make("CartPole-v1"), 0, 0.5))
    assert loopdt.load_episodes("tests/play-v0").environment is None


def test_the_module_that_a_data_set_names_is_not_run(root, tmp_path, monkeypatch):
    written_by_minari(gymnasium.make("CartPole-v1"))
    (tmp_path / "arrived.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    stored = root / "tests/play-v0/data/metadata.json"
    spec = json.dumps({"id": "Arrived-v0", "entry_point": "arrived:Env"})
    stored.write_text(json.dumps({"env_spec": spec, "data_format": "hdf5"}))
    with pytest.warns(LoopdtWarning, match="without rollouts"):
        loopdt.train("tests/play-v0", **TINY)
    assert "arrived" not in sys.modules


def test_a_data_set_that_lost_an_episode_or_is_absent_is_refused(root):
    written_by_minari(gymnasium.make("CartPole-v1"))
    with h5py.File(root / "tests/play-v0/data/main_data.hdf5", "a") as file:
        del file["episode_3"]
    with pytest.raises(InputError, match="11 of its 12 episodes"):
        loopdt.load_episodes("tests/play-v0")
    with pytest.raises(InputError, match="minari download mujoco/hopper/medium-v0"):
        loopdt.load_episodes("mujoco/hopper/medium-v0")


@pytest.mark.parametrize("env", ["Pendulum-v1", "Blackjack-v1", "helpers:Orders-v0"])
def test_minari_loads_what_collect_wrote(cli, root, env):
    command = "collect", env, "--episodes", 3, "--format", "minari", "--out", root / "me/play-v1"
    assert cli(*command).status == 0
    ours, theirs = loopdt.collect(env, episodes=3), minari.load_dataset("me/play-v1")
    assert (theirs.id, theirs.total_steps) == ("me/play-v1", ours.steps)
    assert theirs.recover_environment().action_space == theirs.action_space
    assert [each.rewards.sum() for each in theirs] == pytest.approx(ours.returns)
    again = loopdt.load_episodes("me/play-v1")
    assert again.fingerprint == ours.fingerprint
    np.testing.assert_array_equal(again.final_observations, ours.final_observations)
    assert "already exists" in cli(*command).err


def test_episodes_with_no_final_observations_are_written_without_inventing_them(tmp_path):
    with pytest.warns(LoopdtWarning, match="no final observations"):
        loopdt.save_minari(noise(), tmp_path / "noise")
    assert loopdt.load_episodes(tmp_path / "noise").fingerprint == noise().fingerprint


@pytest.mark.filterwarnings("ignore:The data has no final")
def test_a_guess_about_the_actions_stays_a_guess(tmp_path, root):
    guessed = replace(noise(discrete=True), action_names=("a", "b", "c"))
    loopdt.save_minari(guessed, tmp_path / "named")
    loaded = loopdt.load_episodes(tmp_path / "named")
    assert (loaded.action_names, loaded.action_space_inferred) == (("a", "b", "c"), True)
    with pytest.raises(InputError, match="such as named-v0"):
        loopdt.save_minari(guessed, root / "named")


@pytest.mark.parametrize(
    "dataset_id",
    ["a/play-v0", "a/play", "me/play.1-v0", "data/play-v0", "me/data/play-v0", "me/first-v0/in-v0"],
)
def test_id_that_minari_cannot_list_is_refused(root, dataset_id):
    episodes = loopdt.collect("CartPole-v1", episodes=1)
    loopdt.save_minari(episodes, root / "me/first-v0")
    with pytest.raises(InputError, match="under Minari's root"):
        loopdt.save_minari(episodes, root / dataset_id)
    loopdt.save_minari(episodes, root / "a/b/play-v0")
    assert set(minari.list_local_datasets()) == {"me/first-v0", "a/b/play-v0"}


def test_id_below_a_symbolic_link_in_the_root_is_validated(root, tmp_path):
    episodes = loopdt.collect("CartPole-v1", episodes=1)
    for directory in root, tmp_path / "disk":
        directory.mkdir()
    (root / "linked").symlink_to(tmp_path / "disk")
    with pytest.raises(InputError, match="such as linked/play-v0"):
        loopdt.save_minari(episodes, root / "linked/play")
    loopdt.save_minari(episodes, root / "linked/play-v0")
    assert list(minari.list_local_datasets()) == ["linked/play-v0"]


def write_scored_pendulum(requirements):
    env = gymnasium.make("Pendulum-v1", max_episode_steps=5)
    written_by_minari(env, ref_min_score=-80.0, ref_max_score=-30.0, requirements=requirements)


@pytest.mark.parametrize(
    ("requirement", "cause"),
    [
        ("gymnasium==0.29.1", f"{gymnasium.__version__} is installed"),
        ("NumPy>=1.20,<1.21", f"{np.__version__} is installed"),
        ("absent-simulator>=2", "not installed"),
        ("gymnasium 1.0", "not a valid requirement"),
    ],
)
def test_unmet_requirement_warns_and_removes_the_normalized_score(cli, requirement, cause):
    write_scored_pendulum([requirement, "minari"])
    message = f"requires {requirement} ({cause})"
    assert message in cli("inspect", "tests/play-v0").out
    with pytest.warns(LoopdtWarning, match=re.escape(message)):
        loopdt.train("tests/play-v0", "run", **TINY)
    for arguments in [], ["--env=Pendulum-v1"], ['--env-kwargs={"g": 9.0}']:
        outcome = cli("evaluate", "run", "--episodes=2", "--json", *arguments)
        assert message in outcome.err
        assert "normalized_score" not in outcome.json()["results"][0]


@pytest.mark.filterwarnings("error::loopdt.LoopdtWarning")
def test_met_requirements_keep_the_score_and_survive_saving(root, tmp_path):
    requirements = ["gymnasium[classic-control]>=1.0", "absent; python_version < '3'"]
    write_scored_pendulum(requirements)
    loopdt.load_episodes("tests/play-v0").save(tmp_path / "copy")
    loopdt.save_minari(loopdt.load_episodes(tmp_path / "copy"), root / "tests/copy-v0")
    assert minari.load_dataset("tests/copy-v0").storage.metadata["requirements"] == requirements
    policy = loopdt.train("tests/copy-v0", **TINY)
    assert loopdt.evaluate(policy, episodes=2).results[0].normalized_score is not None


def test_stored_environment_does_not_depend_on_earlier_imports(monkeypatch):
    spec = EnvSpec("Lazy-v0", "helpers:Throttle", max_episode_steps=9, kwargs={"length": 3})
    with monkeypatch.context() as patch:
        patch.setitem(gymnasium.registry, spec.id, spec)
        written_by_minari(gymnasium.make(spec.id))
        registered = loopdt.load_episodes("tests/play-v0").environment
    assert registered == loopdt.load_episodes("tests/play-v0").environment
    assert registered.id == "helpers:Lazy-v0"


def test_saving_keeps_the_environment_whether_or_not_it_is_registered(tmp_path, monkeypatch):
    spec = EnvSpec("Lazy-v0", "helpers:Throttle", max_episode_steps=9, kwargs={"length": 3})
    with monkeypatch.context() as patch:
        patch.setitem(gymnasium.registry, spec.id, spec)
        episodes = loopdt.collect("helpers:Lazy-v0", episodes=2)
        loopdt.save_minari(episodes, tmp_path / "lazy")
    assert loopdt.load_episodes(tmp_path / "lazy").environment == episodes.environment
