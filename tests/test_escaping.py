"""Names from files reach the terminal and reports only as text."""

import json
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import TINY, flags, noise

import loopdt
from loopdt.cli import inspect

CONTROLS = "\x1b\x07\x08\x7f\x9b\r\u2028\u202e\u2066\udc9b"
READABLE = "漢字 Größe می\u200cخوریم"
NAME = f"{READABLE}{CONTROLS}\nforged"


def assert_is_escaped(text):
    assert not set(CONTROLS) & set(text)
    assert not any(line.startswith("forged") for line in text.splitlines())
    assert READABLE in text
    assert r"\x1b" in text


def test_an_origin_is_escaped_in_a_result(cli, untrained):
    untrained.save("policy")
    policy = loopdt.Policy.load("policy")
    policy.info = replace(policy.info, data_origin=NAME)
    policy.save("policy")
    out = cli("evaluate", "policy", "--episodes", 1).out
    assert_is_escaped(out)
    assert len(out.splitlines()) == 2
    assert cli("evaluate", "policy", "--episodes", 1, "--json").json()["data_origin"] == NAME


@pytest.mark.parametrize(
    "arguments",
    [("inspect", NAME), ("inspect", "data", NAME), ("train", "data", "--out=run", f"--env={NAME}")],
    ids=["path", "usage", "environment"],
)
def test_an_error_is_one_escaped_line(cli, arguments):
    noise().save("data")
    status, _, err = cli(*arguments)
    assert (status, len(err.splitlines())) == (2, 1)
    assert_is_escaped(err)


def test_an_origin_is_escaped_in_the_training_summary(cli):
    replace(noise(), origin=NAME).save("data")
    err = cli("train", "data", "--out", "run", *flags(TINY)).err
    assert_is_escaped(err)
    assert any(line.startswith("origin") for line in err.splitlines())


def test_a_dependencys_warning_and_traceback_are_escaped(cli, capsys, monkeypatch):
    def warn_and_raise(arguments):
        warnings.warn(f"\x1b[33m{NAME}\x1b[0m", stacklevel=1)
        raise RuntimeError(READABLE + CONTROLS)

    monkeypatch.setattr(inspect, "run", warn_and_raise)
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    with pytest.raises(RuntimeError) as raised:
        cli("inspect", "data")
    assert_is_escaped(warning := capsys.readouterr().err)
    assert "[33m" not in warning
    sys.excepthook(raised.type, raised.value, raised.tb)
    assert_is_escaped(capsys.readouterr().err)


@pytest.mark.parametrize("kind", [loopdt.InputError, loopdt.LoopdtWarning])
def test_python_errors_and_warnings_are_escaped(kind):
    assert_is_escaped(str(kind(NAME)))


def test_an_arm_name_is_escaped_in_reports_and_tables(finished_study):
    from loopdt.reports.document import Table

    # Punctuation is not part of an arm's file names, so the results stay with the renamed arm.
    arm = f"loop{CONTROLS[:-1]}\n"
    record = json.loads((file := finished_study / "study.json").read_text())
    arms = record["plan"]["arms"]
    arms[arm] = arms.pop("loop")
    record["plan"]["title"] = NAME[:-8]
    file.write_text(json.dumps(record))
    page = loopdt.report(finished_study)
    for path in (page, page.with_suffix(".md")):
        assert_is_escaped(text := Path(path).read_bytes().decode())
        assert r"loop\x1b" in text.replace("\\\\", "\\")
    assert_is_escaped(str(Table(NAME, [NAME], [[NAME]])))
