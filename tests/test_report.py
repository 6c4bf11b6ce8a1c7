import html
import json
import os
import re
import sys

import pytest

from elbowroom.errors import UsageError
from elbowroom.journal.reader import Journal, read_journal
from elbowroom.report.follow import Follower
from elbowroom.report.page import render
from support import browser
from support.cramped import fill
from support.jobs import python

HOSTILE = "<img src=x onerror=console.log(1)><a href='x'>&amp;{{7*7}}%{y}<!--<script>\x1b\udcff"
SHOWN = HOSTILE.replace("\x1b\udcff", r"\x1b\xff")
SAVES = """
    import os, sys, time
    os.makedirs(sys.argv[1])
    for step in range(6):
        open(f"{sys.argv[1]}/model.{step}.pth", "wb").write(bytes(5_000_000))
        time.sleep(1.1)
"""
# Runs after the page's own scripts, and reports what a reader would see.
INSPECT = """<script>setTimeout(() => {
  const texts = (selector, root = document) => [...root.querySelectorAll(selector)].map(each => each.textContent);
  const charts = [...document.querySelectorAll(".chart")];
  Plotly.Fx.hover(charts[0], [{curveNumber: charts[0].data.findIndex(trace => trace.name == "hold"), pointNumber: 0}]);
  document.title = JSON.stringify({
    legends: Object.fromEntries(charts.map(chart => [texts("h3", chart.parentNode)[0], texts(".legendtext", chart)])),
    lines: charts.map(chart => chart.querySelectorAll(".scatterlayer path[d]").length),
    widths: charts.map(chart => chart.querySelector(".nsewdrag").getBBox().width / chart.clientWidth),
    bands: charts[0].querySelectorAll(".shapelayer path").length,
    hover: texts(".hovertext").join(""),
    files: texts(".files .path"),
    timeline: texts(".timeline .tag"),
    memory: texts(".memory td"),
    verdict: texts("#verdict p")[0],
    injected: document.querySelectorAll("img, a").length,
    fetched: performance.getEntriesByType("resource").length,
    overflows: document.documentElement.scrollWidth > innerWidth,
  });
}, 1000)</script>"""


def figures(page):
    return [json.loads(text) for text in re.findall(r'<script type="application/json">(.*?)</script>', page)]


@pytest.mark.slow
def test_a_rescued_run_is_drawn_by_chromium_with_no_network(elbowroom, mounts, needs, tmp_path):
    needs(browser.PROGRAM)
    mounts.shm("64m")  # or what other programs put there meanwhile would count as the run's
    disk, archive = mounts.tmpfs("22m"), mounts.ext4("64m")
    command = python(SAVES, HOSTILE, "</script><script>console.log(2)</script>")
    assert elbowroom("run", "--name", HOSTILE, "--spill", archive, "--", *command, cwd=disk).returncode == 0
    page = tmp_path / elbowroom("report").stdout.strip()
    page.write_text(page.read_text() + INSPECT)

    dom, console = browser.open_page(page, "--dump-dom", "--window-size=1200,900")
    assert console == []
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))
    assert {"this run", "limit", "checkpoint", "hold", "remedy"} <= set(seen["legends"][f"Disk: {disk}"])
    assert "Shared memory: /dev/shm" not in seen["legends"]  # the job used none
    assert "used" in seen["legends"]["Memory"]
    assert "main process" in seen["legends"]["Memory by process"]
    assert min(seen["lines"]) >= 2
    assert min(seen["widths"]) > 0.75
    assert seen["bands"] == len(elbowroom.journal().all("hold"))
    assert SHOWN.replace(" ", "") in seen["hover"].replace(" ", "")
    assert f"{SHOWN}/model.5.pth" in seen["files"]
    assert {"hold", "remedy"} <= set(seen["timeline"])
    assert "main process" in seen["memory"]
    assert seen["verdict"]
    assert (seen["injected"], seen["fetched"], seen["overflows"]) == (0, 0, False)


def test_a_failed_run_has_its_verdict_and_its_curve_meets_the_limit(elbowroom, mounts):
    disk = mounts.tmpfs("40m")
    fill(disk, leave=8 << 20)
    elbowroom("run", "--wait", "0", "--", *python(SAVES, "exp"), cwd=disk)
    page = elbowroom("report", "-o", "-").stdout
    assert elbowroom.verdict()["summary"] in html.unescape(page)
    text = page.partition("<script>")[0]
    assert "`" not in text and "<code>du -xh" in text
    assert all(max(figure["data"][0]["y"]) > 0 for figure in figures(page))
    traces = {trace["name"]: trace for trace in figures(page)[0]["data"]}
    assert traces["this run"]["y"][-1] == traces["limit"]["y"][-1] == pytest.approx(8.39, abs=0.1)
    assert "ENOSPC" in traces["failure"]["hovertext"][0]


def test_the_top_says_what_lives_elsewhere_until_it_is_restored(elbowroom, mounts):
    disk, archive = mounts.tmpfs("40m"), mounts.ext4("64m")
    filler = fill(disk, leave=22 << 20)
    assert (
        elbowroom("run", "--spill", archive, "--", *python(SAVES.replace("1.1", "0"), "exp"), cwd=disk).returncode == 0
    )
    count = sum(path.is_symlink() for path in (disk / "exp").iterdir())
    top = elbowroom("report", "-o", "-").stdout.partition('class="grid"')[0]
    assert re.search(rf"Spilled to {archive}/elbowroom-\S+: {count} files \({5 * count} MB\)", top)
    filler.unlink()
    assert elbowroom("restore").returncode == 0
    assert "Spilled to" not in elbowroom("report", "-o", "-").stdout


def test_a_journal_cut_off_anywhere_still_gives_a_page_and_is_followed(elbowroom, mounts, tmp_path):
    elbowroom("run", "--wait", "0.3s", "--", *python(SAVES, "exp"), cwd=mounts.tmpfs("8m"))
    whole = elbowroom.journal().path.read_bytes()
    path, follower = tmp_path / "cut.jsonl", Follower()
    for size in [*range(whole.index(b"\n") + 1, len(whole), len(whole) // 12), len(whole)]:
        path.write_bytes(whole[:size])
        assert follower.journals([path])[0].records == read_journal(path).records
        assert "Verdict" in render("r", [read_journal(path), Journal([])])[:10000]


def test_a_month_of_samples_is_thinned_without_losing_its_peak():
    sample = {"k": "memory", "kind": "cgroup-v2", "limit_bytes": 10**10, "anon_bytes": 0, "shmem_bytes": 0}
    records = [{"t": 60.0 * n, "used_bytes": 9 * 10**9 if n == 12345 else 10**9 + n, **sample} for n in range(43200)]
    journal = Journal([{"t": 0, "k": "start"}, *records, {"t": 60.0 * 43200, "k": "exit", "code": 0, "signal": None}])
    (figure,) = figures(render("r", [journal]))
    assert len(figure["data"][0]["y"]) < 2000
    assert (max(figure["data"][0]["y"]), figure["layout"]["xaxis"]["range"]) == (9, [0, 720])


def test_of_many_nodes_the_one_that_ran_short_is_shown_first():
    def journal(rank):
        killed = [{"t": 1, "k": "oom_kill", "count": 1, "victim": "job", "pid": 1, "counter": "cgroup"}] * (rank == 777)
        end = {"t": 2, "k": "exit", "code": None, "signal": "SIGKILL"}
        return Journal([{"t": 0, "k": "start", "node": f"gpu{rank}", "rank": rank}, *killed, end])

    page = render("r", [journal(rank) for rank in range(1000)])
    assert re.findall(r"<h2>(gpu\d+)", page) == ["gpu777", "gpu0", "gpu1", "gpu2"]
    assert "996 failed" in page


def test_a_full_disk_leaves_the_earlier_page_whole(elbowroom, mounts):
    disk = mounts.tmpfs("2m")
    (disk / "page.html").write_text("earlier")
    fill(disk, leave=100_000)
    elbowroom("run", "--", "true")
    job = elbowroom("report", "-o", disk / "page.html")
    assert (job.returncode, "No space left" in job.stderr, "-o FILE" in job.stderr) == (1, True, True)
    assert (sorted(os.listdir(disk)), (disk / "page.html").read_text()) == (["filler", "page.html"], "earlier")


@pytest.mark.parametrize(
    ("hidden", "tool", "command"),
    [
        ("", "none", "{} -m pip install"),
        ("pip", "uv", "uv pip install --python {}"),
        ("pip", "none", "pip --python {} install"),
    ],
)
def test_a_missing_extra_is_installed_into_elbowrooms_own_environment(monkeypatch, tmp_path, hidden, tool, command):
    (tmp_path / tool).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for module in ("jinja2", hidden):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError) as caught:
        render("r", [])
    assert str(caught.value).endswith(f": {command.format(sys.executable)} 'elbowroom[report]'")
