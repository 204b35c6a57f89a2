"""Atari games, emulated and preprocessed by ale-py's vector environment."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any, cast

import gymnasium
import numpy as np
from ale_py import AtariVectorEnv

from loopdt.envs.batch import GymnasiumBatch, Step
from loopdt.specs.arrays import Array
from loopdt.specs.atari import SCREEN, Rules

_FRAMES_A_SECOND = 60


class AtariGame(gymnasium.Env[Array, np.int64]):
    """One game, whose observation is one frame and whose reward is the score's change.

    It is a vector environment of one, since a wider one goes on emulating episodes that have
    ended. That shows no raw screen, so a second emulator plays the same moves for `render`.
    """

    def __init__(self, name: str, rules: Rules, render_mode: str | None = None) -> None:
        self.spec = gymnasium.spec(f"ALE/{name}-v5")
        self.render_mode = render_mode
        rate = _FRAMES_A_SECOND / rules.frameskip
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": rate}
        raw = replace(rules, img_height=SCREEN[0], img_width=SCREEN[1], grayscale=False)
        self._emulators = [
            AtariVectorEnv(
                self.spec.kwargs["game"],
                num_envs=1,
                num_threads=1,
                stack_num=1,
                reward_clipping=False,
                episodic_life=False,
                life_loss_info=False,
                **asdict(each),
            )
            for each in ([rules, replace(raw, maxpool=False)] if render_mode else [rules])
        ]
        self.observation_space = gymnasium.spaces.Box(0, 255, rules.frame_shape, np.uint8)
        self.action_space = self._emulators[0].single_action_space
        self._moving = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        frames: list[Array] = [each.reset(seed=seed)[0] for each in self._emulators]
        self._screen = frames[-1][0, 0]
        return frames[0][0, 0], {}

    def begin_step(self, action: np.int64) -> None:
        """Let the emulator work, in its own thread, until `step` asks for the outcome."""
        for emulator in self._emulators:
            emulator.send(np.array([action], np.int64))
        self._moving = True

    def step(self, action: np.int64) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        if not self._moving:
            self.begin_step(action)
        outcomes = [each.recv() for each in self._emulators]
        self._screen, self._moving = outcomes[-1][0][0, 0], False
        frames, rewards, terminated, truncated, _ = outcomes[0]
        return frames[0, 0], float(rewards[0]), bool(terminated[0]), bool(truncated[0]), {}

    def render(self) -> Any:
        return self._screen


class AtariBatch(GymnasiumBatch):
    """Its games are emulated at the same time, on every core."""

    def _reset_instances(self, seeds: Array) -> Array:
        # Making a game and seeding it each load the ROM, so one is seeded while the next is made.
        with ThreadPoolExecutor() as pool:
            return np.array(list(pool.map(self._start, self._first(len(seeds)), seeds.tolist())))

    def step(self, running: Array, actions: Array) -> Step:
        for episode, action in zip(running.tolist(), actions, strict=True):
            cast(AtariGame, self.instances[episode]).begin_step(action)
        return super().step(running, actions)
