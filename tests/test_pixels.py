import json
import pickle
import shutil
from dataclasses import replace

import gymnasium
import imageio_ffmpeg
import numpy as np
import onnxruntime
import pixels
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from helpers import TINY, flags, same_weights, table
from hypothesis import given
from hypothesis import strategies as st

import loopdt
from loopdt import InputError
from loopdt.data.windows import Windows
from loopdt.specs.observations import Layout

DRIFT = "Drift-v0"
MIXED = {"kind": "colour-first", "lamp": True}


@pytest.fixture(scope="module")
def grey():
    return loopdt.collect(DRIFT, episodes=40)


@pytest.fixture(scope="module")
def mixed():
    return loopdt.collect(DRIFT, episodes=40, env_kwargs=MIXED)


def columns_of(episodes):
    ends = np.isin(np.arange(episodes.steps) + 1, episodes.offsets)
    return {"actions": episodes.actions, "rewards": episodes.rewards, "terminals": ends}


def test_motion_is_learned_from_random_play_and_the_target_steers():
    episodes = loopdt.collect(DRIFT, episodes=3000, env_kwargs=MIXED)
    settings = {"loops": 2, "width": 64, "frame_stack": 2, "dropout": 0.0}
    policy = loopdt.train(episodes, steps=700, rollouts=0, **settings)
    worst, best = loopdt.evaluate(policy, target_return=[0, 3]).results
    assert worst.return_mean < 0.6  # random play earns 1
    assert best.return_mean > 2.4  # blind to motion, 1.6 at most


def test_cloning_learns_from_a_stack_of_frames_and_not_from_one():
    class Watcher:
        def reset(self):
            self.before = None

        def __call__(self, frame):
            before, self.before = self.before, frame
            if before is None:
                return 1
            return [np.array_equal(np.roll(before, by, 1), frame) for by in (-4, 0, 4)].index(True)

    episodes = loopdt.collect(DRIFT, episodes=500, policy=Watcher())
    assert (episodes.returns == 3).all()
    settings = {"method": "bc", "steps": 300, "batch_size": 32, "rollouts": 0}
    stacked, single = (loopdt.train(episodes, frame_stack=n, **settings) for n in (2, 1))
    assert loopdt.evaluate(stacked).results[0].return_mean > 2.7
    assert loopdt.evaluate(single).results[0].return_mean < 1.5


@pytest.mark.parametrize("pair", [("grey", "grey-first"), ("colour-last", "colour-first")])
def test_the_place_of_the_channels_changes_nothing(pair):
    first, second = (
        loopdt.train(loopdt.collect(DRIFT, episodes=20, env_kwargs={"kind": kind}), **TINY)
        for kind in pair
    )
    # Adam magnifies the rounding in a gradient near zero.
    weights = first.network.state_dict(), second.network.state_dict()
    torch.testing.assert_close(*weights, rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    "settings",
    [{}, {"frame_stack": 1}, {"architecture": "atari"}, {"local_attention": True}],
    ids=str,
)
def test_acting_sees_what_training_does_and_encodes_each_step_once(mixed, settings):
    # One long episode, so that both the stack and the window slide.
    episodes = replace(
        mixed, offsets=np.array([0, 12]), terminated=np.array([True]), truncated=np.array([False])
    )
    policy = loopdt.train(mixed, **TINY | {"max_timesteps": 9} | settings)
    network = policy.network
    windows = Windows(episodes, network.config.context_length, network.config.frame_stack)
    outputs, encoded = [], []
    for step in range(12):
        start = max(step - 3, 0)
        batch = policy.inputs(windows.gather(np.array([0]), np.array([start])))
        outputs.append(network(*batch[:4])[0, step - start])
    network.encoder.register_forward_hook(lambda _, __, out: encoded.append(out.shape[:2].numel()))
    network.action_head.register_forward_hook(lambda _, __, out: acted.append(out[0]))
    acted, running = [], np.array([0])
    actor = policy.batch_actor(windows.returns_to_go[0], running, policy.actor_options())
    for step in range(12):
        actor.act(running, episodes.observations[step, None], episodes.rewards[step - 1, None])
        actor.history.actions[0, step % actor.history.context_length] = episodes.actions[step]
    torch.testing.assert_close(torch.stack(acted), torch.stack(outputs), atol=1e-4, rtol=0)
    assert encoded == [1] * 12


def test_a_stack_never_reaches_into_the_episode_before(grey):
    policy = loopdt.train(grey, **TINY)
    altered = np.array(grey.observations)
    altered[: grey.offsets[1]] = 255
    first, second = (
        policy.inputs(Windows(each, 4, 4).gather(np.array([1]), np.array([0]))).observations
        for each in (grey, replace(grey, observations=altered))
    )
    assert torch.equal(first, second)


@given(st.integers(16, 200), st.integers(16, 200), st.sampled_from([(), (1,), (3,)]))
def test_images_of_any_size_are_encoded(height, width, channels):
    layout = Layout.of_space(Box(0, 255, (height, width, *channels), np.uint8))
    config = loopdt.ModelConfig(blocks=1, width=8, frame_stack=2)
    policy = loopdt.Policy(config, layout, Discrete(2), loopdt.policy.info.PolicyInfo(0))
    assert policy.actor().act(np.zeros(layout.shape, np.uint8)) in (0, 1)


@given(st.integers(0, 2**31))
def test_images_and_numbers_are_stored_side_by_side_without_loss(seed):
    cameras = Tuple([Box(0, 255, (17, 17), np.uint8), Box(0, 255, (3, 16, 19), np.uint8)])
    space = Dict(a=Box(-1e30, 1e30, (3,)), cameras=cameras, z=Discrete(9), seed=seed)
    layout, sample = Layout.of_space(space), space.sample()
    stored = layout.flatten(sample)
    assert stored.nbytes == 4 * 4 + 17 * 17 + 3 * 16 * 19
    expected = sample["a"], *sample["cameras"], [sample["z"]]
    for part, wanted in zip(layout.split(stored[None]), expected, strict=True):
        np.testing.assert_array_equal(part[0], wanted)


@pytest.mark.parametrize("size", [{"steps": 150}, {"episodes": 45}])
def test_collection_streams_each_frame_to_disk_once_and_in_order(tmp_path, size):
    returned = loopdt.collect(DRIFT, out=tmp_path / "data", policy=lambda frame: 1, **size)
    loopdt.collect(DRIFT, out=tmp_path / "random", **size)
    episodes, random = (loopdt.load_episodes(tmp_path / name) for name in ("data", "random"))
    assert episodes.fingerprint == returned.fingerprint
    assert isinstance(episodes.observations.base, np.memmap)
    assert (tmp_path / "data/observations.npy").stat().st_size == 128 + episodes.steps * 16 * 20
    # The spot ignores actions. Random play interleaves its episodes, and an agent's does not.
    np.testing.assert_array_equal(random.observations, episodes.observations)
    assert {path.name for path in tmp_path.iterdir()} == {"data", "random"}


@pytest.mark.parametrize("size", ["--steps=100000", "--episodes=1000"])
def test_a_collection_that_would_fill_the_disk_is_refused(cli, tmp_path, monkeypatch, size):
    usage = shutil.disk_usage(tmp_path)._replace(free=3000 * 16 * 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    outcome = cli("collect", DRIFT, "--out", "data", size)
    assert outcome.status == 2
    assert "GB free" in outcome.err
    assert not list(tmp_path.iterdir())


def get_step_fingerprint(episodes):
    return replace(episodes, final_observations=None).fingerprint


def test_images_come_alike_from_arrays_and_files(mixed, tmp_path):
    parts = dict(
        zip(("camera", "lamp", "noise"), mixed.layout.split(mixed.observations), strict=True)
    )
    space = gymnasium.make(DRIFT, **MIXED).observation_space
    built = loopdt.Episodes.from_arrays(parts, **columns_of(mixed), observation_space=space)
    arrays = {f"observations/{name}": part for name, part in parts.items()}
    np.savez(tmp_path / "log.npz", **arrays, **columns_of(mixed))
    loopdt.save_minari(mixed, tmp_path / "minari")
    read = loopdt.load_episodes(tmp_path / "log.npz").with_observation_space(space)
    for episodes in built, read, loopdt.load_episodes(tmp_path / "minari"):
        assert episodes.layout == mixed.layout
        assert get_step_fingerprint(episodes) == get_step_fingerprint(mixed)


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        (np.zeros((16, 64, 64, 3), np.float32), "its type is float32"),
        (np.zeros((16, 84, 84), np.int64), "its type is int64"),
        (np.zeros((16, 4, 64, 64, 3), np.uint8), "stack of frames"),
        ({"camera": np.zeros((16, 16, 16), np.uint8), "x": np.full(16, np.nan)}, "NaN"),
    ],
)
def test_frames_that_are_no_images_are_refused(frames, message):
    with pytest.raises(InputError, match=message):
        loopdt.Episodes.from_arrays(**table() | {"observations": frames})


def test_frames_of_the_wrong_size_or_type_are_refused_in_play(grey):
    policy = loopdt.train(grey, **TINY)
    frame = grey.observations[0]
    for wrong, message in (frame / 255, "type is float64"), (frame.T, r"shape \(20, 16\)"):
        with pytest.raises(InputError, match=message):
            policy.actor().act(wrong)
    with pytest.raises(InputError, match=r"uint8 image \(16, 20, 3\)"):
        loopdt.evaluate(policy, env_kwargs={"kind": "colour-last"})
    with pytest.raises(InputError, match="type is float32"):
        loopdt.collect(DRIFT, env_kwargs={"dtype": "float32"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "cql"}, "takes no images"),
        ({"method": "guided"}, "takes no images"),
        ({"next_state_head": True}, "not images"),
    ],
)
def test_what_cannot_use_images_says_so(grey, settings, message):
    with pytest.raises(InputError, match=message):
        loopdt.train(grey, **settings)


def test_only_images_are_stacked(small_play):
    with pytest.raises(InputError, match="frame_stack is for images"):
        loopdt.train(small_play, frame_stack=4)


def test_a_run_on_images_resumes_exactly_and_can_be_fine_tuned(mixed, tmp_path):
    settings = TINY | {"checkpoint_every": 2, "decayed": "matrices"}

    def stop(step, metrics):
        if step == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        loopdt.train(mixed, tmp_path / "run", on_step=stop, **settings)
    resumed = loopdt.train(mixed, tmp_path / "run", **settings)
    assert same_weights(resumed, loopdt.train(mixed, **settings))
    assert same_weights(resumed, loopdt.Policy.load(tmp_path / "run"))
    tuned = loopdt.train(mixed.first(20), init=resumed, steps=2, rollouts=0)
    assert same_weights(tuned.scaling, resumed.scaling)


@pytest.mark.parametrize(
    ("env_kwargs", "settings", "names"),
    [
        ({}, TINY | {"architecture": "atari"}, ["observation"]),
        (MIXED, TINY | {"loops": 2}, ["observation", "image/camera"]),
        ({}, {"method": "rvs", "steps": 4, "frame_stack": 1}, ["observation"]),
    ],
)
def test_an_onnx_file_acts_as_the_policy_does(tmp_path, env_kwargs, settings, names):
    episodes = loopdt.collect(DRIFT, episodes=100, env_kwargs=env_kwargs)
    policy = loopdt.train(episodes, **settings | {"steps": 40})
    loopdt.export(policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    about = json.loads(session.get_modelmeta().custom_metadata_map["loopdt"])
    count, layout = len(episodes), episodes.layout
    running, memory = np.arange(count), np.zeros((count, about["memory_size"]), np.float32)
    targets, seen = np.resize(np.float32([0, 1, 2, 3]), count), set()
    actor = policy.batch_actor(targets, running, policy.actor_options())
    for step in range(4):
        rows = episodes.offsets[:-1] + step
        observations, rewards = episodes.observations[rows], episodes.rewards[rows - 1]
        parts = [layout.numbers_of(observations), layout.split(observations)[0]]
        inputs = dict(zip(names, parts[-len(names) :], strict=True))
        inputs |= {"reward": rewards, "target_return": targets, "memory": memory}
        actions, memory = session.run(["action", "next_memory"], inputs)
        np.testing.assert_array_equal(actions, actor.act(running, observations, rewards))
        seen |= set(actions)
    assert len(seen) > 1


def test_every_command_works_on_images(cli, tmp_path):
    assert cli("collect", DRIFT, "--out=data", "--episodes=30").status == 0
    assert "uint8 image (16, 20)" in cli("inspect", "data").out
    assert cli("train", "data", "--out=run", "--loops=2", *flags(TINY)).status == 0
    outcome = cli("evaluate", "run", "--sweep", "--episodes=5", "--video=play.mp4", "--json")
    assert len(outcome.json()["results"]) == 7
    assert len(list(imageio_ffmpeg.read_frames("play.mp4"))) == 1 + 5
    assert cli("evaluate", "run", "--target-return=auto", "--loops=auto").status == 0
    assert cli("collect", DRIFT, "--out=more", "--episodes=5", "--policy=run").status == 0
    assert cli("probe", "run").status == 0
    assert cli("report", "run").status == 0
    assert "reads images" in cli("export", "run", "--format=huggingface", "--out=hf").err
    assert pixels.SHAPES["grey"] == loopdt.Policy.load("run").observation_shape


def test_an_image_beside_other_columns_stays_an_image(grey, tmp_path):
    speed = np.random.default_rng(0).random(grey.steps)
    np.savez(tmp_path / "log.npz", view=grey.observations, speed=speed, **columns_of(grey))
    read = loopdt.load_episodes(tmp_path / "log.npz", columns={"observation": ["view", "speed"]})
    assert str(read.layout) == "speed (shape (1,)), view (uint8 image (16, 20))"
    speed[5] = np.nan
    np.savez(tmp_path / "log.npz", a=grey.observations, speed=speed, **columns_of(grey))
    with pytest.raises(InputError, match="column 'speed'"):
        loopdt.load_episodes(tmp_path / "log.npz", columns={"observation": ["a", "speed"]})


def test_rounded_numbers_beside_an_image_do_not_end_an_episode(tmp_path):
    random = np.random.default_rng(0)
    frames, numbers = random.integers(256, size=(31, 16, 16), dtype=np.uint8), random.random(31)
    following = {"view": frames[1:].copy(), "speed": numbers[1:].copy()}
    following["speed"][::4] += 1e-6
    following["view"][9, 0, 0] ^= 1
    log = {"obs": {"view": frames[:-1], "speed": numbers[:-1]}, "next_obs": following}
    log |= {"actions": np.arange(30) % 2, "rewards": numbers[1:], "done": np.arange(30) == 29}
    (tmp_path / "log.pkl").write_bytes(pickle.dumps(log))
    assert loopdt.load_episodes(tmp_path / "log.pkl").lengths.tolist() == [10, 20]


def test_the_next_image_may_be_missing_where_an_episode_ends(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(21, 16, 16), dtype=np.uint8)
    following = [None if row == 9 else frames[row + 1] for row in range(20)]
    steps = [
        {"obs": frames[row], "action": row % 2, "reward": 1.0, "next_obs": each, "done": row == 9}
        for row, each in enumerate(following)
    ]
    (tmp_path / "log.pkl").write_bytes(pickle.dumps(steps))
    episodes = loopdt.load_episodes(tmp_path / "log.pkl")
    assert episodes.lengths.tolist() == [10, 10]
    assert np.array_equal(episodes.observations, frames[:20])
    assert episodes.final_observations is None


def test_parts_pair_by_name_and_never_by_a_guess(mixed):
    camera, lamp, noise = mixed.layout.split(mixed.observations)
    logged = {"Noise": noise, "lamp": lamp, "camera": camera}
    episodes = loopdt.Episodes.from_arrays(logged, **columns_of(mixed))
    assert episodes.with_observation_space(mixed.layout).fingerprint == get_step_fingerprint(mixed)
    policy = loopdt.train(episodes, **TINY)
    seen = []
    policy.scaling.register_forward_pre_hook(lambda _, batch: seen.append(batch[0].observations))
    loopdt.evaluate(policy, DRIFT, env_kwargs=MIXED, episodes=20)
    assert seen[0][:, 0, 2].unique().tolist() == [0, 1]  # the lamp, after the noise

    pair = loopdt.Episodes.from_arrays((camera, camera), **columns_of(mixed))
    image = Box(0, 255, camera.shape[1:], np.uint8)
    with pytest.raises(InputError, match="not front"):
        pair.with_observation_space(Dict(wrist=image, front=image))


def test_a_table_of_quantities_is_no_image():
    tables = {"observations": np.zeros((16, 60, 50))}
    assert not loopdt.Episodes.from_arrays(**table() | tables).layout.images
