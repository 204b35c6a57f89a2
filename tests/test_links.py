"""Links in a received run or study directory never lead a write outside it."""

import shutil
from pathlib import Path

import pytest
from helpers import TINY, contents, metrics_of, same_weights
from studies import SMALL, write

import loopdt
from loopdt import InputError

SETTINGS = TINY | {"checkpoint_every": 2, "log_every": 1}


@pytest.fixture(scope="module")
def interrupted_run(small_play, tmp_path_factory):
    """A run that stopped after its first checkpoint, with one more line of metrics."""

    def interrupt(step, metrics):
        if step == 3:
            raise KeyboardInterrupt

    directory = tmp_path_factory.mktemp("links") / "run"
    with pytest.raises(KeyboardInterrupt):
        loopdt.train(small_play, directory, on_step=interrupt, **SETTINGS)
    return directory


@pytest.fixture
def run(interrupted_run, tmp_path):
    return shutil.copytree(interrupted_run, tmp_path / "run")


@pytest.fixture
def outside(tmp_path):
    (directory := tmp_path / "outside").mkdir()
    return directory


def move_and_link(path, outside):
    """Replaces `path` with a symbolic link to it. An absent path becomes an empty directory."""
    if not path.exists():
        path.mkdir(parents=True)
    path.symlink_to(path.rename(outside / path.name))


@pytest.mark.parametrize(
    "name",
    [
        "metrics.jsonl",
        ".lock",
        "run.json",
        "checkpoint.safetensors",
        "policy.safetensors",
        "tensorboard",
        "wandb/logs",
    ],
)
def test_train_refuses_a_symbolic_link_to_the_outside(small_play, run, outside, name):
    move_and_link(run / name, outside)
    before = contents(outside)
    with pytest.raises(InputError, match="symbolic link"):
        loopdt.train(small_play, run, **SETTINGS)
    assert contents(outside) == before


def test_train_does_not_create_the_target_of_a_dangling_link(small_play, run, outside):
    (run / "metrics.jsonl").unlink()
    (run / "metrics.jsonl").symlink_to(outside / "created")
    with pytest.raises(InputError, match="symbolic link"):
        loopdt.train(small_play, run, **SETTINGS)
    assert not contents(outside)


def test_a_hard_linked_copy_resumes_without_changing_the_original(small_play, run, outside):
    (run / ".lock").write_text("not a lock file")
    for file in run.iterdir():
        (outside / file.name).hardlink_to(file)
    before = contents(outside)
    loopdt.train(small_play, run, **SETTINGS)
    assert contents(outside) == before
    assert [line["step"] for line in metrics_of(run)] == [1, 2, 3, 4]


def test_a_run_named_by_a_link_resumes_and_is_reported(small_play, run, outside, tmp_path):
    (link := tmp_path / "latest").symlink_to(run)
    (logs := run / "wandb" / "run-1" / "logs").mkdir(parents=True)
    (logs / "debug-core.log").symlink_to(outside / "core.log")
    (run / "wandb" / "latest-run").symlink_to("run-1")
    assert same_weights(loopdt.train(small_play, link, **SETTINGS), loopdt.Policy.load(run))
    assert loopdt.report(link).samefile(loopdt.report(run))


def test_save_replaces_a_linked_policy_file_and_not_its_target(untrained, run, outside):
    move_and_link(run / "policy.safetensors", outside)
    before = contents(outside)
    untrained.save(run)
    assert contents(outside) == before
    assert same_weights(loopdt.Policy.load(run), untrained)


@pytest.mark.parametrize("create_link", [Path.symlink_to, Path.hardlink_to])
def test_report_replaces_linked_files_and_not_their_targets(run, outside, create_link):
    markdown = loopdt.report(run).with_suffix(".md")
    expected = markdown.read_text()
    (outside / "notes").write_text("notes")
    markdown.unlink()
    create_link(markdown, outside / "notes")
    loopdt.report(run)
    assert (markdown.read_text(), (outside / "notes").read_text()) == (expected, "notes")


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("report", "report run"),
        ("report", "report run --out run/report/new"),
        ("probe-1", "probe run --episodes 1 --out run/probe-1"),
        ("videos", "evaluate run --episodes 1 --video run/videos/clip.gif"),
        ("exports", "export run --out run/exports/policy.onnx"),
    ],
)
def test_an_output_under_a_linked_subdirectory_is_refused(cli, run, outside, name, command):
    move_and_link(run / name, outside)
    status, _, err = cli(*command.split())
    assert (status, contents(outside)) == (2, {})
    assert "symbolic link" in err


def test_evaluate_does_not_store_scores_through_a_link(cli, run, outside):
    move_and_link(run / "evaluations", outside)
    status, _, err = cli("evaluate", "run", "--episodes", 1)
    assert (status, contents(outside)) == (0, {})
    assert "not kept in the run" in err


def test_probe_skips_a_name_that_a_dangling_link_holds(cli, run, outside):
    (run / "probe-1").symlink_to(outside / "created")
    assert Path(cli("probe", "run", "--episodes", 1, "--json").json()["out"]).name == "probe-2"
    assert not contents(outside)


@pytest.mark.parametrize("pattern", ["runs", "results", "data", "data/*", "runs/*/loop/seed-1"])
def test_study_refuses_a_symbolic_link_to_the_outside(finished_study, outside, tmp_path, pattern):
    move_and_link(next(finished_study.glob(pattern)), outside)
    before = contents(outside)
    with pytest.raises(InputError, match="symbolic link"):
        loopdt.study(write(tmp_path, SMALL), finished_study)
    assert contents(outside) == before
