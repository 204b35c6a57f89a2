import json
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import onnxruntime
import pytest
from helpers import TINY, flags

import loopdt
from loopdt import InputError
from loopdt.runs.train import Run
from loopdt.specs import errors
from loopdt.specs.seeds import Stream, draw_seeds
from loopdt.training.learner import learning_rate

ale_py = pytest.importorskip("ale_py")

QBERT, PONG = "ALE/Qbert-v5", "ALE/Pong-v5"
SHORT = {"max_num_frames_per_episode": 600}


@pytest.fixture(scope="module")
def qbert():
    """Its rewards are 25 and more, so clipping shows."""
    return loopdt.collect(QBERT, episodes=4, env_kwargs=SHORT | {"repeat_action_probability": 0.5})


@pytest.fixture(scope="module")
def clipped(qbert):
    return loopdt.train(qbert, clip_rewards=True, **TINY)


def test_episodes_are_those_of_ale_pys_own_vector_environment(qbert):
    reference = ale_py.AtariVectorEnv(
        "qbert",
        4,
        **SHORT,
        repeat_action_probability=0.5,
        noop_max=0,
        use_fire_reset=False,
        reward_clipping=False,
    )
    stacks, _ = reference.reset(seed=draw_seeds(0, Stream.COLLECTION, 4))
    assert qbert.lengths.tolist() == [150] * 4
    assert qbert.truncated.all()
    for step in range(150):
        rows = qbert.offsets[:-1] + step
        np.testing.assert_array_equal(qbert.observations[rows], stacks[:, -1])
        stacks, rewards, *_ = reference.step(qbert.actions[rows])
        np.testing.assert_array_equal(qbert.rewards[rows], rewards)
    assert qbert.rewards.max() >= 25


def test_raw_frames_show_the_same_sticky_game():
    class Viewer:
        raw_frames = True

        def __call__(self, screen):
            screens.append(screen)
            return len(screens) % 6

    screens = []
    rules = SHORT | {"maxpool": False, "grayscale": False, "img_height": 210, "img_width": 160}
    episodes = loopdt.collect(PONG, episodes=2, policy=Viewer(), env_kwargs=rules | {"noop_max": 9})
    np.testing.assert_array_equal(screens, episodes.observations)


def test_the_data_states_every_rule_and_evaluation_follows_them(cli):
    rules = {"img_height": 42, "img_width": 42, "frameskip": 8, "repeat_action_probability": 0}
    given = json.dumps(rules | {"max_num_frames_per_episode": 400})
    assert cli("collect", PONG, "--out=data", "--episodes=2", "--env-kwargs", given).status == 0
    stored = json.loads(Path("data/episodes.json").read_text())["environment"]["kwargs"]
    assert stored.items() > (rules | {"maxpool": True, "noop_max": 0}).items()
    assert cli("train", "data", "--out=run", *flags(TINY)).status == 0

    scores = cli("evaluate", "run", "--episodes=2", "--video=play.mp4", "--json").json()
    assert scores["results"][0]["steps"] == 2 * 50
    assert "'repeat_action_probability': 0.0" in scores["environment"]
    about, *frames = imageio_ffmpeg.read_frames("play.mp4")
    assert (about["size"], about["fps"], len(frames)) == ((160, 210), 7.5, 51)
    sticky = '--env-kwargs={"repeat_action_probability": 0.9}'
    scores = cli("evaluate", "run", "--episodes=1", sticky, "--json").json()
    assert scores["results"][0]["steps"] == 50
    assert cli("report", "run").status == 0


def test_targets_count_the_reward_of_training_and_scores_are_raw(qbert, clipped):
    counts = np.add.reduceat(qbert.rewards > 0, qbert.offsets[:-1])
    assert clipped.info.target_return == counts.max() < qbert.returns.max()
    assert clipped.scaling.return_scale == counts.max()
    actor = clipped.batch_actor(5, np.zeros(1, int), clipped.actor_options())
    for reward in 0, 25, 300:
        actor.act(np.zeros(1, int), qbert.observations[:1], np.array([reward]))
    assert actor.history.remaining == 3

    result = loopdt.evaluate(clipped, episodes=3).results[0]
    assert result.return_mean >= 25
    assert result.normalized_score == pytest.approx(100 * (result.return_mean - 164) / 13_291)


def test_actions_are_sampled_from_the_seed_unless_that_is_turned_off(clipped):
    def actions(**options):
        actor = clipped.actor(**options)
        return [actor.act(np.zeros((84, 84), np.uint8)) for _ in range(20)]

    assert actions(seed=1) == actions(seed=1) != actions(seed=2)
    assert actions(seed=1, sample=False) == actions(seed=2, sample=False)
    few, more = (loopdt.evaluate(clipped, episodes=count, seed=7) for count in (2, 3))
    assert few.sample
    assert few.results[0].returns == more.results[0].returns[:2]


def test_an_onnx_file_samples_and_clips(qbert, clipped, tmp_path):
    loopdt.export(clipped, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    size = json.loads(session.get_modelmeta().custom_metadata_map["loopdt"])["memory_size"]
    inputs = {
        "observation": qbert.observations[:6],
        "reward": np.full(6, 300, np.float32),
        "target_return": np.full(6, 5, np.float32),
        "noise": np.eye(6, dtype=np.float32),
    }
    actions, memory = session.run(
        ["action", "next_memory"], inputs | {"memory": np.zeros((6, size), np.float32)}
    )
    assert actions.tolist() == [0, 1, 2, 3, 4, 5]
    _, memory = session.run(["action", "next_memory"], inputs | {"memory": memory})
    assert (memory[:, 1] == 1).all()  # the rewards so far


def test_the_preset_is_the_papers_network_and_optimiser(qbert):
    run = Run.prepare(qbert, preset="paper-atari")
    width, places, timesteps, actions = 128, 3 * 30, 150, 6
    encoder = (8 * 8 * 4 + 1) * 32 + (4 * 4 * 32 + 1) * 64 + (3 * 3 * 64 + 1) * 64 + 3137 * width
    blocks = 6 * (12 * width**2 + 13 * width)
    others = (places + timesteps + 2 * actions + 2 + 2) * width
    assert run.policy.parameter_count == encoder + blocks + others
    assert run.policy.info.clipped_rewards
    assert run.policy.scaling.pixels.deviation == 255

    decayed, spared, _ = run.learner.optimizer.groups
    assert (decayed.weight_decay, spared.weight_decay) == (0.1, 0)
    assert run.learner.optimizer.second_moment_decay == 0.95
    assert all(each.ndim > 1 for each in decayed.parameters.values())
    assert (
        sum(each.ndim > 1 for each in spared.parameters.values()) == 3
    )  # actions, places and timesteps
    training = run.config.training
    assert training.steps == 5 * 5  # five epochs of 600 windows
    rates = [learning_rate(training, step) for step in range(25)]
    assert max(rates) == pytest.approx(6e-4)
    assert 6e-5 <= rates[-1] < 8e-5


def test_the_example_records_pong_of_mixed_skill(real_data, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1])
    returns = [
        loopdt.collect(
            PONG,
            episodes=1,
            env_kwargs={"repeat_action_probability": 0, "max_num_frames_per_episode": 2400},
            policy="examples.a3c_player:Player",
            policy_kwargs={"weights": real_data / "atari-policies/pong.npz", "most_noise": noise},
        ).returns[0]
        for noise in (0, 1)
    ]
    assert returns[0] >= 3 > returns[1]


@pytest.mark.parametrize(
    ("env", "env_kwargs", "message"),
    [
        ("ALE/Pnog-v5", {}, "Did you mean"),
        (PONG, {"sticky": 0}, "Unknown Atari option 'sticky'"),
        (PONG, {"img_height": 4}, "img_height"),
    ],
)
def test_a_game_that_cannot_be_made_is_refused(env, env_kwargs, message):
    with pytest.raises(InputError, match=message):
        loopdt.collect(env, env_kwargs=env_kwargs)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install '.\[atari\]'"):
        loopdt.collect(PONG)


def test_a_probe_compares_likeliest_actions_and_clipped_returns(clipped):
    findings = loopdt.probe(clipped, against=clipped, episodes=2)
    assert findings.disagreements[0].first_steps == [None, None]
    assert findings.failure_rule.startswith("clipped return")


def test_fine_tuning_keeps_the_units_of_its_targets(qbert, clipped):
    assert loopdt.train(qbert, init=clipped, steps=1, rollouts=0).info.clipped_rewards
    with pytest.raises(InputError, match="counts raw ones"):
        loopdt.train(qbert.with_clipped_rewards(), init=loopdt.train(qbert, **TINY))


def test_a_study_samples_keeps_no_second_copy_and_resumes(qbert, tmp_path):
    qbert.save(tmp_path / "qbert")
    settings = ", ".join(f"{name} = {value}" for name, value in TINY.items())
    (tmp_path / "study.toml").write_text(
        'seeds = [0]\ndata.Qbert.path = "qbert"\nevaluations.usual.episodes = 1\n'
        f"arms.clipped = {{ clip_rewards = true, {settings} }}"
    )
    for _ in range(2):
        loopdt.study(tmp_path / "study.toml", tmp_path / "out", workers=1)
    (result,) = (tmp_path / "out/results").iterdir()
    assert json.loads(result.read_text())["evaluations"]["usual"]["trial"]["sample"]
    assert not (tmp_path / "out/data").exists()


def test_a_games_memory_is_an_ordinary_observation():
    episodes = loopdt.collect(f"ale_py:{PONG}", episodes=1, env_kwargs=SHORT | {"obs_type": "ram"})
    assert episodes.observations.shape[1:] == (128,)
