import inspect
import re
import shlex
import subprocess
import sys
import tomllib
from functools import partial
from pathlib import Path

import pytest

import loopdt
from loopdt.data.readers.vocabulary import Role, parse
from loopdt.runs.config import SETTINGS
from loopdt.studies.plan import Plan

ROOT = Path(__file__).parents[1]
WALKTHROUGH = ROOT / "docs" / "walkthrough.md"
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {WALKTHROUGH})]


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loopdt, "train", partial(loopdt.train, steps=20))  # other tests learn
    names = {}
    for example in examples(page):
        exec(example, names)
    assert "loopdt" in names


def test_the_walkthrough_deploys_a_policy_that_balances(cli):
    write_log, deploy = examples(WALKTHROUGH)
    exec(write_log, {})
    for command in examples(WALKTHROUGH, "sh"):
        _, name, *arguments = shlex.split(command.replace("\\\n", ""))
        status, _, err = cli(name, *arguments, *["--steps=300", "--width=48"] * (name == "train"))
        assert status == 0, err
    alone = f"import sys; sys.modules.update(loopdt=None, torch=None)\n{deploy}"
    printed = subprocess.run([sys.executable, "-c", alone], check=True, capture_output=True).stdout
    assert float(printed.split()[1]) >= 180


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("name", [name for name in loopdt.__all__ if re.match("[a-z]", name)])
def test_help_can_read_each_public_signature(name):
    assert inspect.signature(getattr(loopdt, name)).parameters


def test_the_example_study_is_valid():
    (text,) = examples(ROOT / "docs" / "studies.md", "toml")
    assert len(list(Plan(tomllib.loads(text)).cells())) == 6


def test_the_table_of_column_names_matches_the_code():
    text = (ROOT / "docs" / "logs.md").read_text(encoding="utf-8")
    rows = dict(re.findall(r"^\| `(\w+)` \| (`.*`) \|", text, re.MULTILINE))
    assert rows.keys() == set(Role)
    for role, names in rows.items():
        assert {parse(name).role for name in re.findall("`(.*?)`", names)} == {role}


def test_the_table_of_settings_matches_the_code():
    text = (ROOT / "docs" / "settings.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)` \|.*\| (.*) \|$", text, re.MULTILINE)
    assert dict(rows) == {name: field.description for name, field in SETTINGS.items()}
