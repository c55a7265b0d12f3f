"""The page, in a real browser, and its CSV."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest

from harness.base.errors import InputError
from harness.logs.detail_log import DETAIL_LOG, SUMMARY_LOG
from harness.report.published import known_gpu, load_published
from harness.report.write import write_report
from tests.support import need, sets, tokenrig
from tests.telemetry.support import with_gpu

HOSTILE = "=1+1<img src=x onerror=document.title=1>$\\frac$" + "x" * 90
ACCURACY = "{'rouge1': 44.39, 'rouge2': 22.0, 'rougeL': 28.7, 'gen_num': 24576, 'tokens_per_sample': 294.0}"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One replica that passes, and two at twice the rate under a TPOT limit that they miss."""
    folder = tmp_path_factory.mktemp("runs")
    system = folder / f"{HOSTILE}.yaml"
    system.write_text("extends: instant\nengine: {options: {answer_tokens: 50, cost: {overhead_ms: 4}}}\n")

    def run(name, replicas, *assignments):
        size = ["--qps", 150 * replicas, "--samples", 500 * replicas, *sets(f"replicas.count={replicas}", *assignments)]
        return tokenrig("run", "server", "--system", system, "--out", folder / name, *size, env=with_gpu("")).folder

    one, two = run("one", 1), run("two", 2, "loadgen.tpot_limit_ms=2", "description=</td><script>alert(1)</script>")
    (two / "accuracy.txt").write_text(ACCURACY)
    return one, two


@pytest.fixture(scope="module")
def browser():
    need("playwright")
    from playwright.sync_api import sync_playwright

    if (chromium := shutil.which("chromium")) is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is missing: run `make setup`")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


def opened(browser, path, width):
    """With every section unfolded. The page may load nothing else, log no error and never scroll sideways."""
    page = browser.new_page(viewport={"width": width, "height": 800})
    trouble = []
    page.on("request", lambda request: trouble.append(request.url))
    page.on("console", lambda message: trouble.append(message.text))
    page.goto(path.absolute().as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    assert trouble == [path.absolute().as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("script, img:not([src^='data:image/svg'])").count() == 0
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0 && image.width >= 300)")
    return page


@pytest.mark.parametrize("width", [1280, 360])
def test_one_run_shows_its_verdict_and_margins_first(browser, runs, width):
    page = opened(browser, write_report([runs[1]], None).page, width)
    assert page.locator("h1").inner_text() == f"FAILED Server on {HOSTILE}"
    missed = page.locator(".card.bad", has_text="TPOT p99")
    assert "OVER its own 2 ms limit" in missed.inner_text()
    assert missed.bounding_box()["y"] < 700
    headings = ["Latency", "Over time", "Balance across replicas", "Power", "Accuracy"]
    assert page.locator("h2").all_inner_texts() == [*headings, "Beside published Server results", "Details"]
    assert page.locator("figure img").count() == 10
    assert page.locator(".accuracy td.bad").inner_text().split() == ["-0.0132", "floor", "22.0132"]
    text = page.locator("body").inner_text()
    for words in (
        "this run is simulated",
        "8 chips, not 2",
        "round v5.1, not v6.1",
        "not an MLPerf Power",
        "Replica 1",
    ):
        assert words in text


@pytest.mark.parametrize("width", [1280, 360])
def test_several_runs_are_compared(browser, runs, width):
    page = opened(browser, write_report([runs[0].parent], None).page, width)
    assert page.locator("#runs tbody tr").count() == 2
    assert "from A" in page.locator("#runs").inner_text()
    settings = page.locator("#settings").inner_text()
    assert "replicas.count" in settings and "<script>" in settings and "answer_tokens" not in settings


def test_the_csv_has_the_figures_and_no_formula(runs):
    outcome = tokenrig("report", *runs, "--out", "page.html")
    with Path(outcome.result["csv"]).open(newline="") as file:
        one, two = csv.DictReader(file)
    assert one["system"] == f"'{HOSTILE}" and outcome.result["runs"][0]["system"] == HOSTILE
    efficiency = float(two["tokens_per_second"]) / float(one["tokens_per_second"]) / 2
    assert float(two["scaling_efficiency"]) == pytest.approx(efficiency, rel=1e-5)
    assert (one["scaling_efficiency"], two["verdict"], two["setting:replicas.count"]) == ("", "failed", "2")
    assert "never overwritten" in tokenrig("report", *runs, "--out", "page.html").message("bad-input")


def test_plain_loadgen_logs_are_enough(runs):
    Path("their lögs").mkdir()
    for name in (DETAIL_LOG, SUMMARY_LOG):
        Path("their lögs", name).write_text((runs[0] / name).read_text(), encoding="utf-8-sig", newline="\r\n")
    written = write_report([Path("their lögs", DETAIL_LOG)], None)
    ours = json.loads((runs[0] / "run.json").read_text())["figures"]
    assert written.runs[0]["ttft_p99_ms"] == ours["ttft_p99_ms"]
    assert "Chart: TPOT" in written.page.read_text()


def test_published_logs_match_the_published_table_and_scale_as_reported(shared_data):
    runs = write_report([shared_data / "published"], None).runs
    assert len(runs) == 12 and all(run["verdict"] == "passed" for run in runs if "MI300X" in run["gpu"])
    for run in runs:
        place = (run["round"], known_gpu(run["gpu"]), run["chips"])
        listed = [entry for entry in load_published().results if (entry.round, entry.gpu, entry.chips) == place]
        assert run["tokens_per_second"] in [getattr(entry, run["scenario"]) for entry in listed]
    genoa = next(run for run in runs if run["tokens_per_second"] == 23514.8)
    assert genoa["scaling_efficiency"] == pytest.approx(23514.8 / 8 / 3062.72)
    assert all(run["scaling_efficiency"] is None for run in runs if run["round"] == "v6.0")


def test_damaged_or_missing_files_cost_only_their_own_charts(runs):
    folder = Path(shutil.copytree(runs[0], "copy"))
    (folder / "samples.parquet").write_bytes(b"PAR1")
    shutil.copy(folder / "gpus.parquet", folder / "engines.parquet")
    (folder / SUMMARY_LOG).unlink()
    page = write_report([folder], None).page.read_text()
    assert page.count("damaged-table") == 2 and "FAILED" in page and "Chart: Power" in page


def test_a_path_without_a_test_is_refused_and_nothing_is_written():
    Path("empty").mkdir()
    Path("notes.txt").write_text("x")
    for paths in ([], [Path("empty")], [Path("absent")], [Path("notes.txt")]):
        with pytest.raises(InputError):
            write_report(paths, None)
    assert not Path("results").exists()


def test_a_gh200_is_not_taken_for_an_h200():
    assert [known_gpu(name) for name in ("NVIDIA H200-SXM", "NVIDIA GH200")] == ["H200", None]
