"""The environments and agents that a study's file and its datasets name."""

import sys
from dataclasses import replace

import pytest
from helpers import KEY_TO_DOOR
from studies import write

import loopdt
from loopdt import InputError, LoopdtWarning
from loopdt.specs import memory
from loopdt.specs.environment import Environment
from loopdt.studies.folder import StudyFolder
from loopdt.studies.plan import Plan
from loopdt.studies.schedule import schedule

HEAD = """
seeds = [0]
arms.small = { blocks = 1, width = 16, context_length = 4, steps = 2, rollouts = 0 }
[data.logs]
"""

AGENTS = """
class Constant:
    def __init__(self, action):
        self.action = action

    def __call__(self, observation):
        return self.action

def choose_minimum(observation):
    return 10
"""


def schedule_jobs(directory, text):
    plan = Plan.read(write(directory, HEAD + text))
    return schedule(StudyFolder(directory / "out", plan), directory)


@pytest.mark.parametrize("module_directory", ["plans", "."])
def test_study_collects_with_a_custom_agent(tmp_path, monkeypatch, request, module_directory):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(lambda: sys.modules.pop("study_agents", None))
    (tmp_path / "plans").mkdir()
    (tmp_path / module_directory / "study_agents.py").write_text(AGENTS)
    for policy, expected_action in [
        ('"study_agents:choose_minimum"', 10),
        ('"study_agents:Constant"\npolicy_kwargs.action = 20', 20),
        ('"study_agents:Constant"\npolicy_kwargs.action = 30', 30),
    ]:
        text = f'env = "Throttle-v0"\nepisodes = 3\npolicy = {policy}'
        (job,) = schedule_jobs(tmp_path / "plans", text)
        assert (loopdt.load_episodes(job.data).actions == expected_action).all()


def test_study_imports_no_module_that_only_its_dataset_names(tmp_path, monkeypatch):
    (tmp_path / "uninvited.py").write_text("raise SystemExit('imported')")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    episodes = loopdt.collect("Throttle-v0", episodes=3)
    replace(episodes, environment=Environment("uninvited:Throttle-v0")).save(tmp_path / "data")
    with pytest.warns(LoopdtWarning, match="would import the module 'uninvited'"):
        (job,) = schedule_jobs(tmp_path, 'path = "data"')
    assert (job.source.env, job.trials) == (None, {})


def test_evaluation_merges_its_env_kwargs_over_those_of_the_data(tmp_path):
    text = 'env = "Pendulum-v1"\nepisodes = 2\nenv_kwargs.g = 3.0\n'
    (job,) = schedule_jobs(tmp_path, f"{text}[evaluations.short]\nenv_kwargs.max_episode_steps = 5")
    assert job.trials["short"].env_kwargs == {"g": 3.0, "max_episode_steps": 5}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("episodes = 10_000_000", "episodes=10,000,000"),
        ("env_kwargs.phase_length = 1_000_000_000", "phase_length=1000000000"),
        ("[evaluations.long]\nenv_kwargs.phase_length = 1_000_000_000", "phase_length=1000000000"),
        ("[evaluations.many]\nepisodes = 10_000_000", "episodes.*got 10000000"),
        ("[evaluations.many]\nepisodes = 1_000_000", "episodes=1,000,000"),
    ],
)
def test_oversized_study_is_refused_before_any_run(tmp_path, monkeypatch, text, cause):
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 10**8)
    with pytest.raises(InputError, match=cause):
        schedule_jobs(tmp_path, f'env = "{KEY_TO_DOOR}"\n{text}')


def test_added_evaluation_imports_the_module_that_the_study_names(tmp_path, monkeypatch):
    source = "import gymnasium\ngymnasium.register('Named-v0', 'helpers:Throttle')"
    (tmp_path / "named_by_study.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    text = f'{HEAD}env = "named_by_study:Named-v0"\nepisodes = 3\n'
    # The second worker only evaluates, so training has not imported the module for it.
    for evaluations in "", "[evaluations.added]\nepisodes = 2":
        status = loopdt.study(write(tmp_path, text + evaluations), tmp_path / "out", workers=1)
        assert status.failures == {}
