"""Compares an imported Humanoid policy with Hugging Face's model, and its ONNX file with itself.

Give it humanoid.ckpt from Mafi412/Evolution-Strategies-and-Decision-Transformers.
"""

import os
import sys
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import torch
from sides.hugging_face import build

import loopdt
from loopdt.stats import mean_interval

TARGET, CONTEXT, SCALE = 7000, 20, 1000


class SourceActor:
    """The checkpoint in Hugging Face's model, with none of loopdt's importer or actor."""

    def __init__(self, model):
        self.model, self.steps, self.remaining = model, [], TARGET

    @torch.no_grad()
    def act(self, observation, reward):
        self.remaining -= reward
        step = [observation, np.zeros(17), [self.remaining / SCALE]]
        self.steps.append([torch.tensor(each, dtype=torch.float32) for each in step])
        window = zip(*self.steps[-CONTEXT:], strict=True)
        states, actions, returns = (torch.stack(each)[None] for each in window)
        timesteps = torch.arange(len(self.steps))[None, -CONTEXT:]
        predicted = self.model(states, actions, None, returns, timesteps).action_preds
        self.steps[-1][1] = predicted[0, -1]
        return predicted[0, -1].numpy()


class OnnxActor:
    def __init__(self, session):
        self.session = session
        self.memory = np.zeros((1, session.get_inputs()[3].shape[1]), np.float32)

    def act(self, observation, reward):
        inputs = {"observation": observation, "reward": reward, "target_return": TARGET}
        inputs = {name: np.float32([value]) for name, value in inputs.items()}
        actions, self.memory = self.session.run(
            ["action", "next_memory"], {**inputs, "memory": self.memory}
        )
        return actions[0]


def play(env, seed, actors):
    """The first actor acts, and the others watch. Gives the return and their errors."""
    (observation, _), reward, total, over = env.reset(seed=seed), 0.0, 0.0, False
    errors = np.zeros(len(actors))
    while not over:
        actions = [actor.act(observation, reward) for actor in actors]
        errors = np.maximum(errors, abs(np.array(actions) - actions[0]).max(1))
        observation, reward, terminated, truncated, _ = env.step(actions[0])
        total, over = total + reward, terminated or truncated
    return total, errors


def report(name, returns):
    returns = np.array(returns)
    low, high = mean_interval(returns)
    print(
        f"{name}: {returns.mean():.0f} [{low:.0f}, {high:.0f}], {(returns > 4500).sum()} over 4,500"
    )


def main(checkpoint):
    acting = {"heads": 1, "context_length": CONTEXT, "return_scale": SCALE}
    policy = loopdt.import_policy(
        checkpoint, env="Humanoid-v4", state_normalization=False, **acting
    )
    result = loopdt.evaluate(policy, target_return=TARGET).results[0]
    report("imported", result.returns)

    torch.set_num_threads(1)
    source = build(376, 17, **vars(policy.network.config)).eval()
    weights = torch.load(checkpoint, map_location="cpu")
    renamed = {name.replace("transformer.", "encoder."): each for name, each in weights.items()}
    renamed["encoder.wpe.weight"] = torch.zeros_like(source.encoder.wpe.weight)
    assert not source.load_state_dict(renamed, strict=False).missing_keys
    env = gymnasium.make("Humanoid-v4")
    report("source", [play(env, seed, [SourceActor(source)])[0] for seed in result.seeds])

    with tempfile.TemporaryDirectory() as folder:
        loopdt.export(policy, Path(folder, "policy.onnx"))
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        session = onnxruntime.InferenceSession(Path(folder, "policy.onnx"))
    played = [
        play(env, seed, [policy.actor(TARGET), SourceActor(source), OnnxActor(session)])
        for seed in result.seeds[:10]
    ]
    errors = np.max([each[1] for each in played], 0)
    print(f"Largest differences: source {errors[1]:.1e}, ONNX {errors[2]:.1e}")


if __name__ == "__main__":
    main(sys.argv[1])
