"""Writes the made-up logs that the others read. Speed and memory do not depend on the values."""

import pickle
from pathlib import Path

import h5py
import numpy as np
import polars as pl
from sides.serving import serve

import loopdt

LENGTH = 200
SPREADSHEET = {"separator": ";", "decimal_comma": True}


def save_steps(episodes, path):
    """Under the names that d3rlpy's `MDPDataset` takes."""
    ends = np.zeros((2, episodes.steps), np.float32)
    ends[:, episodes.offsets[1:] - 1] = episodes.terminated, ~episodes.terminated
    arrays = {name: getattr(episodes, name) for name in ("observations", "actions", "rewards")}
    np.savez(path, **arrays, terminals=ends[0], timeouts=ends[1])


def noise(steps, discrete=False):
    """Of Hopper's sizes, in episodes of 1,000 steps."""
    random = np.random.default_rng(0)
    return loopdt.Episodes.from_arrays(
        random.standard_normal((steps, 11), np.float32),
        random.integers(4, size=steps) if discrete else random.uniform(-1, 1, (steps, 3)),
        random.random(steps, np.float32),
        step_limit=1000,
    )


def steps(path, steps, discrete=False, env=None):
    return lambda: save_steps(
        loopdt.collect(env, steps=steps) if env else noise(steps, discrete), path
    )


def table(rows, size, following):
    random, index = np.random.default_rng(0), np.arange(rows)
    states = random.standard_normal((size, rows + 1), np.float32)
    return pl.DataFrame(
        {
            "episode": index // LENGTH,
            "step": index % LENGTH,
            **{f"obs_{place}": values[:-1] for place, values in enumerate(states)},
            "action": random.integers(4, size=rows),
            "reward": random.standard_normal(rows, np.float32),
            **{f"next_obs_{n}": values[1:] for n, values in enumerate(states) if following},
            "done": index % LENGTH == LENGTH - 1,
        }
    )


def write(path, rows, size, form):
    frame = table(rows, size, following=form == "next")
    vectors = frame.select(pl.exclude("^obs_.*$"), obs=pl.concat_list("^obs_.*$"))
    arrays = {"obs": frame.select("^obs_.*$").to_numpy(order="c")}
    arrays |= {name: frame[name].to_numpy() for name in ("action", "reward", "done")}
    if form == "spreadsheet":
        frame.write_csv(path, include_bom=True, line_terminator="\r\n", **SPREADSHEET)
    elif form == "shuffled":
        frame.sample(fraction=1, shuffle=True, seed=0).write_csv(path)
    elif form == "cells":
        text = pl.col("obs").cast(pl.List(pl.String)).list.join(", ")
        vectors.with_columns(obs="[" + text + "]").write_csv(path)
    elif form == "json":
        vectors.write_ndjson(path)
    elif form == "parquet":
        vectors.write_parquet(path)
    elif form == "npz":
        with path.open("wb") as file:
            np.savez(file, **arrays)
    elif form == "hdf5":
        with h5py.File(path, "w") as file:
            file.update(arrays)
    elif form == "pickle":
        starts = range(0, rows, LENGTH)
        episodes = [{name: a[at : at + LENGTH] for name, a in arrays.items()} for at in starts]
        path.write_bytes(pickle.dumps(episodes))
    elif form == "minari":
        loopdt.save_minari(loopdt.Episodes.from_arrays(*arrays.values()), path)
    else:
        frame.write_csv(path)


def log(path, **options):
    return lambda: write(Path(path), **options)


def parsing(path, form):
    """The floor for a table: polars, which only parses it."""
    read = {"json": pl.read_ndjson, "parquet": pl.read_parquet}.get(form, pl.read_csv)
    return lambda: len(read(path, **SPREADSHEET if form == "spreadsheet" else {}))


if __name__ == "__main__":
    serve(steps, log, parsing)
