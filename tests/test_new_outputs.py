"""An output that must be new never replaces anything."""

import os
import re
import shutil
from pathlib import Path

import pytest
from helpers import KEY_TO_DOOR, contents, noise

import loopdt
from loopdt import InputError
from loopdt.files import atomic


@pytest.fixture
def create_during_write(monkeypatch):
    """Creates a user's file when the output is flushed, which is just before it is renamed."""

    def install(path):
        def create_file(descriptor):
            path.parent.mkdir(exist_ok=True)
            path.write_text("user's")

        monkeypatch.setattr(os, "fsync", create_file)

    return install


WRITERS = {
    "dataset": lambda policy, episodes, out: episodes.save(out),
    "minari": lambda policy, episodes, out: loopdt.save_minari(episodes, out),
    "video": lambda policy, episodes, out: loopdt.evaluate(policy, episodes=1, video=out),
}


@pytest.mark.parametrize("name", ["out.gif", "out.gif/notes"])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_that_appears_during_the_write_is_kept(
    untrained, small_play, tmp_path, create_during_write, writer, name
):
    create_during_write(tmp_path / name)
    with pytest.raises(InputError, match="already exists"):
        WRITERS[writer](untrained, small_play.first(2), tmp_path / "out.gif")
    assert contents(tmp_path) == {tmp_path / name: b"user's"}


@pytest.mark.parametrize("out", [".", "../empty"])
def test_the_working_directory_is_not_replaced(cli, tmp_path, monkeypatch, out):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir("empty")
    status, _, err = cli("collect", KEY_TO_DOOR, "--episodes", 1, "--out", out)
    assert (status, Path.cwd(), contents(tmp_path)) == (2, tmp_path / "empty", {})
    assert "working directory" in err


def test_a_dangling_link_is_not_vacant(tmp_path):
    (tmp_path / "out").symlink_to(tmp_path / "target")
    with pytest.raises(InputError, match="already exists"):
        noise().save(tmp_path / "out")


@pytest.mark.parametrize("name", ["empty", "link"])
def test_an_empty_directory_is_filled_under_windows_rename_rules(tmp_path, monkeypatch, name):
    def rename_as_windows(source, destination, rename=os.rename):
        if Path(destination).is_dir():
            raise PermissionError(13, "Access is denied", str(source))
        rename(source, destination)

    monkeypatch.setattr(os, "rename", rename_as_windows)
    monkeypatch.setattr(os, "replace", rename_as_windows)
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    noise().save(tmp_path / name)
    assert loopdt.load_episodes(tmp_path / "empty").fingerprint == noise().fingerprint


def test_replacing_is_an_explicit_option(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(InputError, match="already exists"), atomic(path) as partial:
        partial.write_text("new")
    with atomic(path, replace=True) as partial:
        partial.write_text("new")
    assert contents(tmp_path) == {path: b"new"}


def test_a_report_replaces_only_a_report_of_the_same_directory(cli, finished_study):
    first, second = sorted(finished_study.glob("runs/*/loop/*"))
    assert cli("report", first, "--out", finished_study / "report").status == 2
    for _ in range(2):
        assert cli("report", first, "--out", "site").status == 0
    before = contents(Path("site"))
    status, _, err = cli("report", second, "--out", "site")
    assert (status, contents(Path("site"))) == (2, before)
    assert "not an earlier report of" in err


def test_a_moved_report_with_no_recorded_source_is_replaced(finished_study, tmp_path):
    run = next(finished_study.glob("runs/*/*/*"))
    page = loopdt.report(run)
    page.write_text(re.sub('<meta name="loopdt-source".*', "", page.read_text()))
    assert "Run moved" in loopdt.report(shutil.move(run, tmp_path / "moved")).read_text()
