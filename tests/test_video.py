import os
import subprocess
import sys
from ctypes.util import find_library

import imageio_ffmpeg
import numpy as np
import pytest
from helpers import KEY_CHAIN, KEY_TO_DOOR, TINY

import loopdt
from loopdt import InputError
from loopdt.envs.camera import Camera
from loopdt.envs.key_to_door import KeyToDoorSolver
from loopdt.envs.task import Task
from loopdt.specs.environment import Environment


def watch(path):
    about, *frames = imageio_ffmpeg.read_frames(str(path))
    shape = *about["size"][::-1], 3
    return about, np.array([np.frombuffer(each, np.uint8).reshape(shape) for each in frames])


def centre(frame, color):
    """(right, down) of the pixels near a colour."""
    return np.argwhere(abs(frame.astype(int) - color).max(-1) < 30).mean(0)[::-1]


@pytest.mark.parametrize("name", ["clip.mp4", "a clip; 100%d.GIF"])
def test_a_grid_task_is_filmed_step_by_step(untrained, cli, tmp_path, name):
    untrained.save("policy")
    assert cli("evaluate", "policy", "--video", name).status == 0
    about, frames = watch(tmp_path / name)
    assert (len(frames), about["fps"]) == (28, 4)
    rooms = [centre(frame, (0, 114, 178))[0] * 3 // about["size"][0] for frame in frames]
    assert rooms == [0] * 9 + [1] * 9 + [2] * 10
    assert "already exists" in cli("evaluate", "policy", "--video", name).err


def test_the_picture_shows_a_move_up_as_up_and_a_touched_key():
    camera, running = Camera(Task(Environment(KEY_TO_DOOR))), np.array([0])
    camera.batch.reset(np.array([0]))
    before = centre(camera.frame(), (0, 114, 178))
    observations = camera.batch.step(running, np.array([0])).observations
    assert centre(camera.frame(), (0, 114, 178)) - before == pytest.approx([0, -48])
    key = centre(camera.frame(), (230, 159, 0))
    for _ in range(8):
        action = KeyToDoorSolver().act(running, observations, None)
        observations = camera.batch.step(running, action).observations
    assert centre(camera.frame(), (0, 158, 115)) == pytest.approx(key)


def test_what_cannot_be_filmed_is_refused(untrained, tmp_path):
    with pytest.raises(InputError, match=r"an \.mp4 or a \.gif file"):
        loopdt.evaluate(untrained, video=tmp_path / "clip.avi")
    policy = loopdt.train(loopdt.collect(KEY_CHAIN, episodes=5), **TINY)
    with pytest.raises(InputError, match="cannot draw itself"):
        loopdt.evaluate(policy, video=tmp_path / "clip.mp4")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
@pytest.mark.parametrize("name", ["clip.mp4", "clip.gif"])
def test_a_failed_write_by_ffmpeg_is_an_error_and_leaves_no_file(
    untrained, cli, tmp_path, monkeypatch, name
):
    # Past the file size limit, writes fail as on a full disk.
    script = f"trap '' XFSZ; ulimit -f 1; exec '{imageio_ffmpeg.get_ffmpeg_exe()}' \"$@\""
    (wrapper := tmp_path / "ffmpeg").write_text(f"#!/bin/sh\n{script}\n")
    wrapper.chmod(0o755)
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", str(wrapper))
    untrained.save("policy")
    status, _, err = cli("evaluate", "policy", "--episodes", 1, "--video", name)
    assert (status, sorted(each.name for each in tmp_path.iterdir())) == (2, ["ffmpeg", "policy"])
    assert f"{name}: ffmpeg exited with status" in err


def film_hopper(folder, prelude=""):
    """In a new process, since the first choice of a renderer lasts as long as the process."""
    pytest.importorskip("mujoco")
    episodes = loopdt.collect("loopdt/Hopper-D4RL-v0", episodes=3)
    loopdt.train(episodes, **TINY).save(folder / "policy")
    hidden = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM")
    code = f"{prelude}\nfrom loopdt.cli.main import main; main()"
    return subprocess.run(
        [sys.executable, "-c", code, "evaluate", "policy", "--episodes=1", "--video=clip.mp4"],
        cwd=folder,
        env={name: value for name, value in os.environ.items() if name not in hidden},
        capture_output=True,
        text=True,
    )


@pytest.mark.skipif(not find_library("OSMesa"), reason="libosmesa6 is not installed")
def test_mujoco_is_filmed_with_no_display(tmp_path):
    outcome = film_hopper(tmp_path)
    assert outcome.returncode == 0, outcome.stderr
    about, frames = watch(tmp_path / "clip.mp4")
    assert about["fps"] == 25
    assert frames[0].std() > 20
    assert abs(frames[0].astype(int) - frames[-1]).max() > 50


@pytest.mark.skipif(not find_library("OSMesa"), reason="libosmesa6 is not installed")
def test_the_camera_follows_the_body(tmp_path):
    far_from_the_origin = """
import gymnasium.envs.mujoco as base
usual = base.MujocoEnv.set_state
base.MujocoEnv.set_state = lambda env, place, speed: usual(env, [15, *place[1:]] + 0 * place, speed)
"""
    outcome = film_hopper(tmp_path, far_from_the_origin)
    assert outcome.returncode == 0, outcome.stderr
    red, _, blue = watch(tmp_path / "clip.mp4")[1][0].astype(int).transpose(2, 0, 1)
    assert np.argwhere(red - blue > 30)[:, 1].mean() / red.shape[1] == pytest.approx(0.5, abs=0.1)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems need no package")
def test_a_missing_renderer_is_named(tmp_path):
    outcome = film_hopper(tmp_path, "import ctypes.util; ctypes.util.find_library = lambda _: None")
    assert (outcome.returncode, [each.name for each in tmp_path.iterdir()]) == (2, ["policy"])
    assert "libosmesa6" in outcome.stderr
    assert "Traceback" not in outcome.stderr
