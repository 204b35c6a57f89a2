"""Hugging Face's `DecisionTransformerModel`, in loops that do no more than its examples do."""

import gymnasium
import numpy as np
import torch
import transformers
from sides.serving import play, serve


def build(observation_size, action_size, blocks, heads, width, context_length, **_):
    config = transformers.DecisionTransformerConfig(
        state_dim=observation_size,
        act_dim=action_size,
        hidden_size=width,
        n_layer=blocks,
        n_head=heads,
        max_ep_len=1000,
        n_positions=max(1024, 3 * context_length),
        bos_token_id=None,
        eos_token_id=None,
    )
    return transformers.DecisionTransformerModel(config)


def predict(model, returns_to_go, observations, actions, timesteps):
    steps = {"states": observations, "actions": actions, "timesteps": timesteps}
    mask = torch.ones_like(timesteps)
    return model(**steps, returns_to_go=returns_to_go[..., None], attention_mask=mask).action_preds


def training(data, sizes, bfloat16=False, device="cpu", steps=1):
    """It has no sampler. This one ignores where episodes end, and so costs less than a real one."""
    log, random = np.load(data), np.random.default_rng(0)
    tables = [torch.from_numpy(log[name]) for name in ("rewards", "observations", "actions")]
    model = build(tables[1].shape[1], tables[2].shape[1], **sizes).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=1e-4)
    window = np.arange(sizes["context_length"])

    def update():
        starts = random.integers(len(tables[0]) - len(window), size=(sizes["batch_size"], 1))
        rows = torch.from_numpy(starts + window)
        batch = [each.to(device) for each in (*(table[rows] for table in tables), rows % 1000)]
        with torch.autocast(torch.device(device).type, torch.bfloat16, bfloat16):
            loss = (predict(model, *batch) - batch[2]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
        return loss.item()

    return lambda: [update() for _ in range(steps)]


class Actor:
    """Keeps only the context, unpadded."""

    def __init__(self, model, context_length):
        self.model, self.kept, self.timestep, self.remaining = model, context_length, 0, 1.0
        shapes = (), (model.config.state_dim,), (model.config.act_dim,)
        self.history = [torch.zeros(1, 0, *shape) for shape in shapes]

    @torch.inference_mode()
    def __call__(self, observation, reward=0.0):
        self.remaining -= reward / 1000
        newest = self.remaining, observation, np.zeros(self.model.config.act_dim)
        self.history = [
            torch.cat([old, torch.tensor(new, dtype=torch.float32)[None, None]], 1)[:, -self.kept :]
            for old, new in zip(self.history, newest, strict=True)
        ]
        self.timestep += 1
        timesteps = torch.arange(max(self.timestep - self.kept, 0), self.timestep).clamp(max=999)
        action = predict(self.model, *self.history, timesteps[None])[0, -1]
        self.history[2][0, -1] = action
        return action.numpy()


def model_for(task, sizes):
    return build(*task.observation_space.shape, *task.action_space.shape, **sizes).eval()


def evaluation(env, rules, sizes, episodes):
    model = model_for(task := gymnasium.make(env, **rules), sizes)
    return lambda: [play(task, Actor(model, sizes["context_length"])) for _ in range(episodes)]


def decision(env, sizes):
    actor = Actor(model_for(task := gymnasium.make(env), sizes), sizes["context_length"])
    observation, _ = task.reset(seed=0)
    for _ in range(sizes["context_length"]):
        actor(observation)
    return lambda: actor(observation).tolist()


def version():
    return lambda: f"transformers {transformers.__version__}"


if __name__ == "__main__":
    serve(training, evaluation, decision, version)
