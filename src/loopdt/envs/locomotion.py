"""Hopper, Walker2d and HalfCheetah with the physics that D4RL's v2 data was logged under.

MuJoCo before 2.1.1 weighed a capsule as a cylinder longer by one radius, and gave a contact the
larger of its two geoms' margins, where today's adds them. Gym then also paid the alive bonus on
the falling step.
"""

from copy import copy
from functools import cache
from typing import Any

import mujoco
from gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from gymnasium.envs.mujoco.mujoco_env import MujocoEnv
from gymnasium.envs.mujoco.walker2d_v5 import Walker2dEnv

_INERTIAL_FIELDS = ("body_mass", "body_inertia", "body_ipos", "body_iquat")


@cache
def _restored_model(xml_path: str) -> Any:
    spec = mujoco.MjSpec.from_file(xml_path)
    # Applied below instead: the compiler's warning about this setting also writes a log file.
    total_mass, spec.compiler.settotalmass = spec.compiler.settotalmass, -1
    model = spec.compile()

    # Let the compiler weigh the cylinders, and keep the capsules for collisions.
    for geom in spec.geoms:
        if geom.type == mujoco.mjtGeom.mjGEOM_CAPSULE:
            compiled = model.geom(geom.id)
            radius, half_length, _ = compiled.size
            geom.type = mujoco.mjtGeom.mjGEOM_CYLINDER
            geom.size = radius, half_length + radius / 2, 0
            geom.fromto[0] = float("nan")  # MuJoCo's "unset"
            geom.alt.type = mujoco.mjtOrientation.mjORIENTATION_QUAT
            geom.pos, geom.quat = compiled.pos, compiled.quat
    cylinders = spec.compile()
    for name in _INERTIAL_FIELDS:
        getattr(model, name)[:] = getattr(cylinders, name)
    if total_mass > 0:
        scale = total_mass / model.body_mass.sum()
        model.body_mass *= scale
        model.body_inertia *= scale
    model.geom_margin /= 2
    mujoco.mj_setConst(model, mujoco.MjData(model))
    return model


class _RestoredPhysics(MujocoEnv):
    def _initialize_simulation(self) -> tuple[Any, Any]:
        model = copy(_restored_model(self.fullpath))
        screen = model.vis.global_
        screen.offwidth = max(screen.offwidth, self.width)
        screen.offheight = max(screen.offheight, self.height)
        return model, mujoco.MjData(model)


class _BonusOnFalling:
    _healthy_reward: float

    @property
    def healthy_reward(self) -> float:
        return self._healthy_reward


class Hopper(_BonusOnFalling, HopperEnv, _RestoredPhysics):
    pass


class Walker2d(_BonusOnFalling, Walker2dEnv, _RestoredPhysics):
    # v5's own file gives the two feet equal friction, which D4RL's walker did not have.
    def __init__(self, xml_file: str = "walker2d.xml", *args: Any, **kwargs: Any) -> None:
        super().__init__(xml_file, *args, **kwargs)


class HalfCheetah(HalfCheetahEnv, _RestoredPhysics):
    pass
