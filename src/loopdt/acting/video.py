"""Films one episode, with no display."""

import errno
import os
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import chain
from pathlib import Path

import imageio_ffmpeg
import numpy as np

from loopdt.acting.playing import check_spaces
from loopdt.envs.camera import Camera
from loopdt.envs.task import Task
from loopdt.files import atomic, require_vacant
from loopdt.policy.actor import ActorOptions
from loopdt.policy.policy import Policy
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError

_MOST_FRAMES_A_SECOND, _MOST_SECONDS = 30, 60
_PALETTE = "split[frames][copy];[copy]palettegen[colors];[frames][colors]paletteuse=dither=none"
_EVEN_SIDES = "pad=ceil(iw/2)*2:ceil(ih/2)*2"
_ENCODINGS = {
    # Players need even sides, and yuv420p.
    ".mp4": ["-c:v", "libx264", "-pix_fmt", "yuv420p", "-vf", _EVEN_SIDES, "-f", "mp4"],
    ".gif": ["-c:v", "gif", "-pix_fmt", "pal8", "-filter_complex", _PALETTE, "-f", "gif"],
}


def film(
    policy: Policy, task: Task, seed: int, target: float, options: ActorOptions, path: Path
) -> None:
    """Write the episode that starts from `seed` in real time, or its first minute."""
    if path.suffix.lower() not in _ENCODINGS:
        raise InputError(f"Name the video as an .mp4 or a .gif file, not {path.name}.")
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file for the video.")
    require_vacant(path)
    encoding = _ENCODINGS[path.suffix.lower()]
    running, seeds = np.zeros(1, int), np.array([seed])
    actor = policy.batch_actor(target, seeds, options, check_spaces(policy, task))

    with closing(Camera(task)) as camera, atomic(path) as partial:
        stride = -int(-camera.steps_per_second // _MOST_FRAMES_A_SECOND)

        def frames() -> Iterator[Array]:
            observations, rewards = camera.batch.reset(seeds), np.zeros(1)
            yield camera.frame()
            for timestep in range(1, int(_MOST_SECONDS * camera.steps_per_second)):
                step = camera.batch.step(running, actor.act(running, observations, rewards))
                observations, rewards = step.observations, step.rewards
                over = step.terminated[0] or step.truncated[0]
                if over or timestep % stride == 0:
                    yield camera.frame()
                if over:
                    return

        _encode_frames(frames(), camera.steps_per_second / stride, encoding, partial)


def _encode_frames(frames: Iterator[Array], fps: float, encoding: list[str], path: Path) -> None:
    """Runs ffmpeg directly, because `imageio_ffmpeg.write_frames` ignores its exit status."""
    first = next(frames)
    height, width = first.shape[:2]
    command = [
        *(imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", "-xerror"),
        *("-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{width}x{height}", "-r", str(fps)),
        *("-i", "-", *encoding, os.fspath(path)),
    ]
    with (
        ThreadPoolExecutor(1) as reader,
        subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as ffmpeg,
    ):
        assert ffmpeg.stdin and ffmpeg.stderr  # noqa: PT018
        log = reader.submit(ffmpeg.stderr.read)  # or a full pipe would block ffmpeg
        try:
            with ffmpeg.stdin as pipe:
                for frame in chain([first], frames):
                    pipe.write(frame.tobytes())
        except BrokenPipeError:
            if ffmpeg.wait() == 0:  # the environment raised it, since ffmpeg did not fail
                raise
        first_error = log.result().decode(errors="replace").partition("\n")[0].strip()
    if ffmpeg.returncode:
        message = f"ffmpeg exited with status {ffmpeg.returncode} ({first_error or 'no message'})"
        raise OSError(errno.EIO, message, os.fspath(path))
