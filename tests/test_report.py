import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
from helpers import TINY, contents
from markdown_it import MarkdownIt
from scipy import stats
from studies import HEAD, write

import loopdt


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.addresses, self.rows, self.in_cell = set(), [], [], False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]
        self.in_cell = tag in ("td", "th")
        if tag == "tr":
            self.rows.append([])
        elif self.in_cell:
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        self.in_cell = False

    def handle_data(self, data):
        if self.in_cell:
            self.rows[-1][-1] += data

    def row(self, name):
        return next(row for row in self.rows if row[0] == name)


def pages(page):
    """The HTML page, and the Markdown one as a viewer would show it."""
    markdown = page.with_suffix(".md").read_text(encoding="utf-8")
    rendered = MarkdownIt().enable(["table", "strikethrough"]).render(markdown)
    return Page(page.read_text(encoding="utf-8")), Page(rendered)


def edit(folder, arm, seed, change):
    file = folder / "results" / f"rooms_{arm}_seed-{seed}.json"
    record = json.loads(file.read_text())
    change(record)
    file.write_text(json.dumps(record))


def set_solved(folder, arm, solved):
    for seed, count in enumerate(solved):
        scores = {"trained": {"episodes": 64, "census": True, "success_rate": count / 64}}
        edit(
            folder,
            arm,
            seed,
            lambda each, s=scores: each["evaluations"]["layouts"].update(scores=s),
        )


def test_every_seed_is_shown_with_t_intervals_and_paired_differences(finished_study):
    stack, loop = [10, 50], [13, 54]
    set_solved(finished_study, "stack", stack)
    set_solved(finished_study, "loop", loop)
    for part in ("runs", "data"):
        shutil.rmtree(finished_study / part)
    low, high = stats.ttest_1samp(loop, 0).confidence_interval()
    least, most = stats.ttest_rel(loop, stack).confidence_interval()
    html, markdown = pages(loopdt.report(finished_study))
    assert html.rows == markdown.rows
    assert html.row("loop") == [
        "loop",
        "13, 54",
        f"33.5 [{low:.3g}, {high:.3g}]",
        f"+3.5 [{least:+.3g}, {most:+.3g}]",
    ]
    parameters = json.loads(next(finished_study.glob("results/*loop*")).read_text())["parameters"]
    assert any(row[:2] == ["loop", f"{parameters:,}"] for row in html.rows)


def test_ties_and_missing_seeds_get_no_interval(finished_study):
    set_solved(finished_study, "stack", [64, 64])
    set_solved(finished_study, "loop", [1, 60])
    (finished_study / "results" / "rooms_loop_seed-0.json").unlink()
    html, _ = pages(loopdt.report(finished_study))
    assert html.row("stack")[1:3] == ["64, 64", "64 (all tie)"]
    assert html.row("loop")[1:] == ["-, 60", "60 (one seed)", "-4 (one seed)"]
    assert html.row("rooms / loop / seed 0")[1] == "Not finished"


def test_a_seed_that_never_reports_a_success_counts_as_zero(finished_study):
    for arm in ("stack", "loop"):
        for seed in (0, 1):
            scores = {"episodes": 10, "census": False, "return_mean": 0}
            scores |= {"success_rate": 1} if (arm, seed) == ("loop", 0) else {}
            change = {"layouts": {"scores": {"trained": scores}}}
            edit(finished_study, arm, seed, lambda each, new=change: each.update(evaluations=new))
    html, _ = pages(loopdt.report(finished_study))
    assert html.row("stack")[1] == "0.0, 0.0"
    assert html.row("loop")[1] == "100.0, 0.0"
    assert html.row("loop")[3].startswith("+50.0 [")


def test_the_page_stands_alone_and_its_figures_are_also_files(finished_study):
    page = loopdt.report(finished_study)
    html, markdown = pages(page)
    assert len(html.addresses) == len(markdown.addresses) == 4
    assert all(address.startswith("data:image/png;base64,") for address in html.addresses)
    assert all((page.parent / name).read_bytes()[1:4] == b"PNG" for name in markdown.addresses)
    before = contents(page.parent)
    assert contents(loopdt.report(finished_study).parent) == before


def test_names_stay_text(tmp_path):
    names = ["<script>alert(1)</script>", "../../a|b *c* [d](e) `f` &amp; ~~g~~", r"_$\oops{$ 漢字"]
    arms = "".join(f"[arms.'{name}']\n" for name in names)
    text = f"title = '{names[0]}'\ndescription = '# <img src=x>'" + HEAD.replace("[0, 1]", "[0]")
    (project := tmp_path / "project").mkdir()
    plan = write(project, f"{text}{arms}[evaluations.'{names[1]}']")
    loopdt.study(plan, project / "out", workers=1)
    for page in pages(loopdt.report(project / "out")):
        assert not page.tags & {"script", "a", "em", "code", "s"}
        assert len(page.addresses) == 4
        assert {row[0] for row in page.rows} >= set(names)
    assert {path.name for path in [*tmp_path.iterdir(), *project.iterdir()]} == {
        "project",
        "out",
        "plan.toml",
    }


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda record: record["data"].update(fingerprint="other"), "and is now other"),
        (lambda record: record["settings"].update(width=99), "width was 16 and is now 99"),
        (lambda record: record.update(version=3), "Upgrade loopdt"),
        (lambda record: record.pop("settings"), "damaged"),
    ],
)
def test_results_that_do_not_belong_are_refused(cli, finished_study, change, cause):
    edit(finished_study, "loop", 1, change)
    status, _, err = cli("report", finished_study)
    assert status == 2
    assert cause in err


def test_a_run_is_reported_with_its_evaluations(cli, small_play):
    loopdt.train(small_play, "run", **TINY)
    assert "None yet" in loopdt.report("run").read_text()
    for _ in range(2):
        result = cli("evaluate", "run", "--episodes", 30, "--json").json()["results"][0]
    html, _ = pages(Path(cli("report", "run", "--json").json()["report"]))
    (row,) = [row for row in html.rows if row[0].startswith("loopdt/")]
    low, high = result["success_interval"]
    assert row[-1] == f"{result['success_rate']:.1%} [{low:.1%}, {high:.1%}]"


def test_only_an_earlier_report_is_written_over(cli, finished_study):
    Path("mine").mkdir()
    Path("mine/report.html").write_text("mine")
    assert cli("report", finished_study, "--out", "mine").status == 2
    assert contents(Path("mine")) == {Path("mine/report.html"): b"mine"}
    assert "no study.json or run.json" in cli("report", "mine").err
