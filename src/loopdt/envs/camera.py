"""An environment that draws itself, on a machine that may have no display."""

import os
import sys
from ctypes.util import find_library

import gymnasium
import numpy as np

from loopdt.envs.batch import GymnasiumBatch
from loopdt.envs.task import Task
from loopdt.specs.arrays import Array
from loopdt.specs.errors import InputError

_USUAL_STEPS_PER_SECOND = 30
# Gymnasium would first try a backend that needs a display. OSMesa needs no GPU driver either.
_HEADLESS_BACKENDS = {"osmesa": "OSMesa", "egl": "EGL"}


class Camera:
    """`batch` plays one episode, and `frame` draws where it stands."""

    def __init__(self, task: Task) -> None:
        if not task.drawable:
            raise InputError(f"{task.environment} cannot draw itself, so it cannot be filmed.")
        self._env = env = task.make_one(render_mode="rgb_array")
        renderer = getattr(env.unwrapped, "mujoco_renderer", None)
        self._uses_opengl = renderer is not None
        if renderer is not None and renderer.camera_id == -1:
            # Gymnasium can leave the free camera chosen, and the body then runs out of the picture.
            following = np.flatnonzero(renderer.model.cam_mode)
            renderer.camera_id = int(following[0]) if following.size else -1
        if self._uses_opengl and sys.platform == "linux" and "MUJOCO_GL" not in os.environ:
            found = (name for name, library in _HEADLESS_BACKENDS.items() if find_library(library))
            os.environ["MUJOCO_GL"] = next(found, "glfw")
        self.batch = GymnasiumBatch(lambda: env, task.layout)
        self.steps_per_second: float = env.metadata.get("render_fps") or _USUAL_STEPS_PER_SECOND

    def frame(self) -> Array:
        """(height, width, 3) bytes."""
        try:
            return np.ascontiguousarray(self._env.render(), np.uint8)
        except gymnasium.error.DependencyNotInstalled as error:
            raise InputError(f"Cannot film this environment: {error}") from None
        except Exception as error:  # PyOpenGL, GLFW and MuJoCo each fail in their own way
            if not self._uses_opengl:
                raise
            raise InputError(
                f"MuJoCo found no renderer (MUJOCO_GL is {os.environ.get('MUJOCO_GL')}: {error}). "
                "Install OSMesa, which Debian and Ubuntu call libosmesa6."
            ) from None

    def close(self) -> None:
        self._env.close()
