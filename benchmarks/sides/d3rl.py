"""d3rlpy, with pandas for its logs."""

import json
import pickle
from functools import partial
from pathlib import Path

import d3rlpy
import gymnasium
import numpy as np
import torch
from d3rlpy import algos, preprocessing
from d3rlpy.dataset import MDPDataset
from sides.serving import play, serve

BASELINES = {
    "bc": algos.BCConfig,
    "sac": algos.SACConfig,
    "cql": algos.CQLConfig,
    "bear": algos.BEARConfig,
    "iql": algos.IQLConfig,
}


def transformer(shape, actions, discrete, sizes, guided=False):
    """On frames, as its reproduction of the paper's Atari runs sets it up."""
    common = {
        "batch_size": sizes["batch_size"],
        "context_size": sizes["context_length"],
        "num_layers": sizes["blocks"],
        "num_heads": sizes["heads"],
    }
    encoder = d3rlpy.models.VectorEncoderFactory([sizes["width"]], exclude_last_activation=True)
    optimizer = d3rlpy.optimizers.AdamWFactory(weight_decay=1e-4, clip_grad_norm=0.25)
    if len(shape) == 3:
        encoder = d3rlpy.models.PixelEncoderFactory(
            feature_size=sizes["width"], exclude_last_activation=True
        )
        optimizer = d3rlpy.optimizers.GPTAdamWFactory(
            betas=(0.9, 0.95), weight_decay=0.1, clip_grad_norm=1.0
        )
        scaler = preprocessing.PixelObservationScaler()
        common |= {"observation_scaler": scaler, "max_timestep": 27_000}
    if guided:
        config = algos.TACRConfig(
            **common, actor_encoder_factory=encoder, actor_optim_factory=optimizer
        )
    else:
        kind = (
            algos.DiscreteDecisionTransformerConfig if discrete else algos.DecisionTransformerConfig
        )
        config = kind(**common, encoder_factory=encoder, optim_factory=optimizer)
    algorithm = config.create("cpu:0")
    algorithm.create_impl(shape, actions)
    return algorithm


def baseline(method, buffer, cloning_steps=0):
    """d3rlpy's defaults, whose sizes are ours, with its scalers on."""
    own = {"bear": {"warmup_steps": cloning_steps}, "bc": {"batch_size": 256}}.get(method, {})
    config = BASELINES[method](
        observation_scaler=preprocessing.StandardObservationScaler(),
        action_scaler=preprocessing.MinMaxActionScaler(),
        **own,
    )
    algorithm = config.create("cpu:0")
    algos.utility.build_scalers_with_transition_picker(algorithm, buffer)
    algorithm.build_with_dataset(buffer)
    return algorithm


def training(data, sizes=None, method="dt", bfloat16=False, steps=1):
    arrays = dict(np.load(data))
    shape, discrete = arrays["observations"].shape[1:], arrays["actions"].dtype.kind == "i"
    if len(shape) == 2:
        shape, arrays["observations"] = (4, *shape), arrays["observations"][:, None]
        arrays["trajectory_slicer"] = d3rlpy.dataset.FrameStackTrajectorySlicer(4)
        arrays["transition_picker"] = d3rlpy.dataset.FrameStackTransitionPicker(4)
    buffer = MDPDataset(**arrays)
    if method in BASELINES:
        algorithm = baseline(method, buffer)
        sample = partial(buffer.sample_transition_batch, algorithm.batch_size)
    else:
        actions = buffer.dataset_info.action_size
        algorithm = transformer(shape, actions, discrete, sizes, guided=method == "guided")
        sample = partial(
            buffer.sample_trajectory_batch, sizes["batch_size"], sizes["context_length"]
        )

    def update():
        with torch.autocast("cpu", torch.bfloat16, bfloat16):
            return algorithm.update(sample())

    return lambda: [update() for _ in range(steps)]


def make(env, rules):
    if not env.startswith("ALE/"):
        return gymnasium.make(env, **rules)
    import ale_py  # noqa: F401

    game = gymnasium.wrappers.AtariPreprocessing(
        gymnasium.make(env, frameskip=1, **rules), noop_max=0
    )
    return gymnasium.wrappers.FrameStackObservation(game, 4)


def actor_for(task, sizes):
    discrete = isinstance(task.action_space, gymnasium.spaces.Discrete)
    actions = int(task.action_space.n) if discrete else task.action_space.shape[0]
    algorithm = transformer(task.observation_space.shape, actions, discrete, sizes)
    return algorithm.as_stateful_wrapper(0)


def evaluation(env, rules, sizes, episodes):
    actor = actor_for(task := make(env, rules), sizes)
    return partial(d3rlpy.metrics.evaluate_transformer_with_environment, actor, task, episodes)


def decision(env, sizes):
    actor = actor_for(task := make(env, {}), sizes)
    observation, _ = task.reset(seed=0)
    for _ in range(sizes["context_length"]):
        actor.predict(observation, 0)
    return lambda: actor.predict(observation, 0).tolist()


def collection(env, steps):
    discrete = isinstance((task := make(env, {})).action_space, gymnasium.spaces.Discrete)
    policy = (algos.DiscreteRandomPolicyConfig if discrete else algos.RandomPolicyConfig)().create()
    return lambda: policy.collect(task, n_steps=steps, show_progress=False).transition_count


def reading(path, form):
    """It reads no log itself. This is the least that its user writes, knowing the columns."""
    import h5py
    import minari
    import pandas as pd

    def from_table():
        options = {"sep": ";", "decimal": ","} if form == "spreadsheet" else {}
        read = {"json": partial(pd.read_json, lines=True), "parquet": pd.read_parquet}
        table = read.get(form, pd.read_csv)(path, **options)
        if form == "shuffled":
            table = table.sort_values(["episode", "step"])
        if "obs" in table:
            observations = list(map(json.loads, table["obs"]) if form == "cells" else table["obs"])
        else:
            observations = table.filter(regex="^obs_")
        steps = (table[name].to_numpy() for name in ("action", "reward", "done"))
        return np.ascontiguousarray(observations, np.float32), *steps

    def from_arrays():
        with h5py.File(path) if form == "hdf5" else np.load(path) as file:
            return [file[name][:] for name in ("obs", "action", "reward", "done")]

    def from_pickle():
        parts = (each.values() for each in pickle.loads(Path(path).read_bytes()))
        return map(np.concatenate, zip(*parts, strict=True))

    def from_minari():
        episodes = minari.MinariDataset(f"{path}/data")
        parts = ((e.observations[:-1], e.actions, e.rewards, e.terminations) for e in episodes)
        return map(np.concatenate, zip(*parts, strict=True))

    read = {"hdf5": from_arrays, "npz": from_arrays, "pickle": from_pickle, "minari": from_minari}
    return lambda: MDPDataset(*read.get(form, from_table)()).size()


def returns(data, method, steps, seed, env, starts):
    """Of a baseline, after training on one thread."""
    torch.set_num_threads(1)
    d3rlpy.seed(seed)
    buffer = MDPDataset(**np.load(data))
    algorithm = baseline(method, buffer, steps // 10)  # its 40,000 would outlast the run
    for _ in range(steps):
        algorithm.update(buffer.sample_transition_batch(algorithm.batch_size))

    def act(observation, reward):
        return algorithm.predict(observation[None])[0]

    return lambda: [play(gymnasium.make(env), act, start) for start in starts]


def version():
    return lambda: f"d3rlpy {d3rlpy.__version__}"


if __name__ == "__main__":
    serve(training, evaluation, decision, collection, reading, returns, version)
