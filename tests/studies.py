"""Small studies that the tests share."""

import json

from helpers import KEY_TO_DOOR

HEAD = f"""
seeds = [0, 1]

[settings]
blocks = 1
width = 16
context_length = 4
steps = 6
rollouts = 1

[data.rooms]
env = "{KEY_TO_DOOR}"
episodes = 100
success_rate = 0.3
"""

SMALL = f"""{HEAD}
[arms]
stack = {{ blocks = 2 }}
loop = {{ loops = 2 }}

[evaluations.layouts]
loops = [1, 2, "auto"]
"""


def write(folder, text, name="plan.toml"):
    (folder / name).write_text(text, encoding="utf-8")
    return folder / name


def results_in(folder, without=("train_seconds", "machines")):
    records = {path.name: json.loads(path.read_text()) for path in folder.glob("results/*.json")}
    return {
        name: {key: value for key, value in record.items() if key not in without}
        for name, record in records.items()
    }
