import json
from dataclasses import fields, replace

import h5py
import numpy as np
import pytest
from gymnasium.spaces import Box
from helpers import contents, noise, table

from loopdt import Episodes, InputError, load_episodes


def write(path, arrays):
    if path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


formats = pytest.mark.parametrize("suffix", [".npz", ".hdf5"])


@formats
def test_d4rls_layout_loads_with_its_quirks(tmp_path, suffix):
    arrays = {name: array.astype(np.float64) for name, array in table().items()}
    arrays |= {name: arrays[name][:, None] for name in ("rewards", "terminals")}
    arrays |= {"next_observations": arrays["observations"] + 1, "metadata/iteration": 7}
    episodes = load_episodes(write(tmp_path / f"log{suffix}", arrays))
    assert replace(episodes, final_observations=None).fingerprint == noise().fingerprint
    np.testing.assert_allclose(episodes.final_observations, episodes.observations[[4, 7, 15]] + 1)


def test_a_d4rl_name_gives_the_environment_and_its_step_limit(tmp_path):
    arrays = table([2500], observation_size=11) | {"actions": np.zeros((2500, 3))}
    del arrays["timeouts"]
    episodes = load_episodes(write(tmp_path / "hopper_medium_replay-v2.hdf5", arrays))
    assert episodes.environment.id == "loopdt/Hopper-D4RL-v0"
    assert episodes.action_space == Box(-1, 1, (3,))
    assert episodes.lengths.tolist() == [1000, 1000, 500]
    for other in ("hopper-medium-v0.npz", "walker2d-medium-v2.npz"):
        assert load_episodes(write(tmp_path / other, arrays)).environment is None


@pytest.mark.parametrize(
    ("name", "episodes", "steps", "mean"),
    [
        ("d4rl/hopper-medium-v2.npz", 21, 9013, "1327.38"),
        ("d4rl/hopper-medium-replay-v2.npz", 50, 8491, "444.90"),
        ("d4rl/halfcheetah-medium-v2.npz", 18, 8991, "2432.88"),
        ("d4rl/halfcheetah-medium-replay-v2.npz", 20, 9990, "1494.06"),
        ("d4rl/walker2d-medium-replay-v2.npz", 40, 10394, "643.39"),
        ("d4rl/walker2d-expert-v2.npz", 16, 9990, "3069.80"),
        ("d3rlpy/cartpole_v1.1.0.h5", 1582, 99866, "63.1"),
        ("d3rlpy/pendulum_v1.1.0.h5", 500, 99500, "-180.5"),
        ("minari/D4RL/door/human-v2", 25, 6729, "802.8"),
        ("coach/acrobot_dataset.csv", 30, 9804, "-326.2"),
        ("imitation/cartpole_final.npz", 57, 26964, "473.1"),
        ("cs285/expert_data_Hopper-v4.pkl", 2, 2000, "3718"),
    ],
)
def test_real_files_give_their_known_figures(cli, real_data, name, episodes, steps, mean):
    summary = cli("inspect", real_data / name, "--json").json()
    assert (summary["episodes"], summary["steps"]) == (episodes, steps)
    assert f"{summary['return_mean']:.{len(mean.partition('.')[2])}f}" == mean


@formats
def test_files_that_cannot_be_read_whole_are_refused(tmp_path, suffix):
    path, arrays = tmp_path / f"log{suffix}", table()
    whole = write(path, arrays).read_bytes()
    for content, cause in [(whole[:-200], " is damaged"), (b"", ": It is empty")]:
        path.write_bytes(content)
        with pytest.raises(InputError, match=f"{path.name}{cause}"):
            load_episodes(path)
    arrays["hit_time_out"] = arrays.pop("timeouts")
    with pytest.raises(InputError, match="'hit_time_out' may end episodes"):
        load_episodes(write(path, arrays))
    del arrays["rewards"]
    with pytest.raises(InputError, match="usual name for the reward"):
        load_episodes(write(path, arrays))


def test_a_pickle_inside_a_file_is_never_run(tmp_path):
    class Touches:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    path = write(tmp_path / "log.npz", table() | {"rewards": np.array([Touches()] * 16)})
    with pytest.raises(InputError):
        load_episodes(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["collected", "inferred", "unbounded"])
def test_saved_episodes_come_back_whole(tmp_path, small_play, kind):
    episodes = {
        "collected": small_play,
        "inferred": Episodes.from_arrays(**table() | {"timeouts": None}),
        "unbounded": Episodes.from_arrays(
            **table(), action_space=Box(-np.inf, 4, (2,)), env="A-v0"
        ),
    }[kind]
    episodes.save(tmp_path / "data")
    loaded = load_episodes(tmp_path / "data")
    for field in fields(Episodes):
        np.testing.assert_equal(getattr(loaded, field.name), getattr(episodes, field.name))
    assert isinstance(loaded.observations.base, np.memmap)


def test_saving_overwrites_nothing(tmp_path):
    noise().save(tmp_path / "data")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="already exists"):
        noise(seed=1).save(tmp_path / "data")
    assert contents(tmp_path) == before


def test_a_change_to_any_stored_file_is_noticed(tmp_path):
    noise().save(tmp_path)
    for path, whole in contents(tmp_path).items():
        for content in (whole[: len(whole) // 2], whole[:-2] + bytes([whole[-2] ^ 1]) + whole[-1:]):
            path.write_bytes(content)
            with pytest.raises(InputError, match="damaged"):
                load_episodes(tmp_path)
        path.write_bytes(whole)


def test_a_later_format_version_is_refused(tmp_path):
    noise().save(tmp_path)
    index = tmp_path / "episodes.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"version": 3}))
    with pytest.raises(InputError, match=r"format version 3.*Upgrade"):
        load_episodes(tmp_path)
