import csv
import json
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.answers import normal
from tests.graphs.samples import graph_of, rotation

pytestmark = pytest.mark.no_device

NAMES = ["=1+1", " @SUM(A1)", "</script><script>document.title='x'</script>", '<img src="x"> \\ $data', "é;=2\n\x1b[2J"]


@pytest.fixture(scope="module")
def profile(shared_runners):
    def layers(b, x):
        for name in NAMES:
            x = b.MatMul(x, rotation(64), name=name)
        return x

    with shared_runners("discrete").load(graph_of(layers, x=("n", 64))) as runner:
        return runner.profile({"x": normal(64, 64)})


@pytest.fixture(scope="module")
def browser():
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    program = Path(os.environ.get("LAHAR_CHROMIUM") or shutil.which("chromium") or pytest.skip("there is no Chromium"))
    # `./dev` unpacks it with the libraries that the system lacks.
    libraries = [*program.parent.parent.glob("*-linux-gnu"), *program.parent.parent.glob("*-linux-gnu/pulseaudio")]
    environment = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries))}
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=quiet, env=environment)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a profile's page, which must ask for nothing else and complain of nothing."""
    path, asked, complaints = tmp_path / "page.html", [], []
    with browser.new_context(offline=True, viewport={"width": 1200, "height": 1400}) as context:
        page = context.new_page()
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda message: complaints.append(message.text))

        def visit(profile):
            profile.to_html(path)
            page.goto(path.as_uri())
            return page

        yield visit
    assert (asked, complaints) == ([path.as_uri()], [])


def point_at(page, chart, across, down):
    box = page.locator(chart).bounding_box()
    page.mouse.move(box["x"] + 68 + across * (box["width"] - 76), box["y"] + 8 + down * (box["height"] - 28))
    return page.locator("#tip")


def test_the_csv_has_a_row_a_step_and_no_formula(profile, tmp_path):
    profile.to_csv(tmp_path / "p.csv")
    with (tmp_path / "p.csv").open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC))
    assert [row["name"] for row in rows] == ["'=1+1", "' @SUM(A1)", *NAMES[2:4], "é;=2\\n\\x1b[2J"]
    assert (rows[0]["alive"], rows[1]["disposed"]) == ("'=1+1", "'=1+1")
    assert [(row["seconds"], row["used"]) for row in rows] == [(step.seconds, step.used) for step in profile.steps]


def test_a_cell_is_no_longer_than_a_spreadsheet_takes(profile, tmp_path):
    replace(profile, steps=(replace(profile.steps[0], alive=("tensor",) * 9000),)).to_csv(tmp_path / "p.csv")
    (row,) = csv.DictReader((tmp_path / "p.csv").read_text().splitlines())
    assert len(row["alive"]) < 32768
    assert row["alive"].endswith("(9000 in all)")


def test_the_trace_has_a_track_for_the_worker_and_a_memory_counter(profile, tmp_path):
    profile.to_trace(tmp_path / "p.json")
    events = json.loads((tmp_path / "p.json").read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    slices = sorted((event for event in events if event["ph"] == "X"), key=lambda event: event["ts"])
    assert [x["name"] for x in slices] == ["upload", *NAMES[:4], "é;=2\\n\\x1b[2J", "download"]
    assert {tracks[x["tid"]] for x in slices} == {"queue 0"}
    assert [x["dur"] for x in slices[1:-1]] == pytest.approx([step.seconds * 1e6 for step in profile.steps], abs=0.01)
    assert [sum(x["args"].values()) for x in events if x["ph"] == "C"] == [step.total for step in profile.steps]


def test_the_page_shows_names_as_text_and_names_what_is_hovered(profile, visit):
    page = visit(profile)
    shown = [*NAMES[:4], "é;=2\\u{a}\\u{1b}[2J"]
    assert page.locator("tbody td:nth-child(2)").all_text_contents() == shown
    page.get_by_label("By step").check()
    for place, name in enumerate(shown):
        assert point_at(page, "#schedule", (place + 0.5) / 5, 0.5).locator("div").first.text_content() == name
    during_third = {point_at(page, "#arena", 0.5, down).locator("div").first.text_content() for down in (0.25, 0.75)}
    assert during_third == {*NAMES[1:3]}
    expect(point_at(page, "#live", 0.5, 0.5)).to_contain_text("32 KiB live, and 64 KiB with no reuse")
    assert (page.title(), page.locator("img").count(), page.locator("script").count()) == ("Lahar profile", 0, 2)


def test_the_page_sorts_scrolls_and_zooms_quickly_at_5000_steps(profile, visit):
    step, tenant = profile.steps[0], profile._slots[1]
    steps = [replace(step, name=f"s{n}", start=n * 1e-3, seconds=(1 + n * 7 % 5000) * 2e-7) for n in range(5000)]
    tenants = [tenant._replace(offset=n % 2 * tenant.size, first=n, last=min(n + 1, 4999)) for n in range(5000)]
    page = visit(replace(profile, steps=tuple(steps), _slots=tuple(tenants), _transfers=()))
    assert page.evaluate("performance.getEntriesByType('navigation')[0].domComplete") < 5000
    assert page.locator("*").count() < 1000

    start, names = time.perf_counter(), page.locator("tbody td:nth-child(2)")
    page.get_by_role("button", name="Time").click()
    expect(names.first).to_have_text(max(steps, key=lambda step: step.seconds).name)
    page.locator("#scroller").evaluate("scroller => scroller.scrollTop = scroller.scrollHeight")
    expect(names.last).to_have_text("s0")

    point_at(page, "#schedule", 0.8, 0.5)
    page.mouse.down()
    point_at(page, "#schedule", 0.81, 0.5)
    page.mouse.up()
    assert 3990 < int(point_at(page, "#schedule", 0.2, 0.5).locator("div").first.text_content()[1:]) < 4030
    assert time.perf_counter() - start < 10


def test_a_profile_with_no_steps_still_makes_a_page(profile, visit):
    page = visit(replace(profile, steps=(), seconds=0, _slots=(), _transfers=()))
    expect(page.locator("#figures")).to_contain_text("Steps0")
