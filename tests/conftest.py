import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import studies
from helpers import KEY_TO_DOOR, TINY
from hypothesis import settings

import loopdt
from loopdt.cli.main import main

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # before a test module imports onnxruntime
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command line in this process, from an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = 0
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def real_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"the third-party data is not in {folder}")
    return folder


@pytest.fixture(scope="session")
def d4rl_folder(real_data):
    return real_data / "d4rl"


@pytest.fixture(scope="session")
def random_play():
    return loopdt.collect(KEY_TO_DOOR, episodes=6000)


@pytest.fixture(scope="session")
def small_play():
    return loopdt.collect(KEY_TO_DOOR, episodes=200, success_rate=0.2)


@pytest.fixture(scope="session")
def untrained(small_play):
    """A Key-to-Door policy for tests that do not need it to be good."""
    return loopdt.train(small_play, **TINY)


@pytest.fixture(scope="session")
def _small_study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    loopdt.study(studies.write(folder, studies.SMALL), folder / "out", workers=2)
    return folder / "out"


@pytest.fixture
def finished_study(_small_study, tmp_path):
    """A copy of the folder of `studies.SMALL`, with all four runs done."""
    return Path(shutil.copytree(_small_study, tmp_path / "out"))
