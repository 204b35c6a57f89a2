"""The environments that `import loopdt` registers."""

import gymnasium

from loopdt.specs.d4rl import BODIES, STEP_LIMIT

KEY_TO_DOOR_ROOM_SIZES = {"loopdt/KeyToDoor-3x3-v0": 3, "loopdt/KeyToDoor-4x4-v0": 4}


def register_environments() -> None:
    for name, room_size in KEY_TO_DOOR_ROOM_SIZES.items():
        gymnasium.register(
            name, "loopdt.envs.key_to_door:KeyToDoorEnv", kwargs={"room_size": room_size}
        )
    gymnasium.register("loopdt/KeyChain-v0", "loopdt.envs.key_chain:KeyChainEnv")
    for name, body in BODIES.items():
        entry = f"loopdt.envs.locomotion:{body.name}"
        gymnasium.register(name, entry, max_episode_steps=STEP_LIMIT)
