"""The report's diagnosis, and the page in a real browser."""

import inspect
import random
import re
import shutil
import sys
import textwrap
from types import SimpleNamespace

import pytest

import allocator
from tests.commands import HEADER, RMM_SAMPLE, TORCH_SAMPLE, invoke, refusal, write_log
from tests.rigs import KiB, MiB

MARKUP = "</script><img src=x onerror=alert(1)>\"'&amp;{{7*7}}"


def report(path, tmp_path, *flags):
    done = invoke("report", path, "-o", tmp_path / "r.html", *flags)
    assert done.exit_code == 0, done.stderr
    return done.stdout


def at_failure(pool, tmp_path, program):
    with (
        pool.record_events(call_sites=True, snapshot_on_oom=tmp_path / "s.pickle"),
        pytest.raises(allocator.OutOfMemoryError),
    ):
        program()
    return report(tmp_path / "s.pickle", tmp_path)


@pytest.mark.growth("chunks")
def test_it_names_the_setting_that_would_have_saved_the_run(host, tmp_path):
    def program():
        pool.malloc(60 * MiB)
        stranding = pool.malloc(2 * MiB)
        return stranding, pool.malloc(70 * MiB)

    pool = host.pool(limit="120MiB", release="on_demand")
    text = at_failure(pool, tmp_path, program)
    first = program.__code__.co_firstlineno
    assert f"test_report.py:{first + 3} in program." in text.splitlines()[1]
    assert 'could not be used: try `release="adaptive"`, though' in text.splitlines()[0]
    assert f"test_report.py:{first + 2} in program stranded the most: its 2.00 MiB kept 58" in text
    assert 'gets past that request with `release="adaptive"`' in text


@pytest.mark.growth("chunks")
def test_it_promises_no_setting_to_a_job_that_is_nearly_full_part_way(host, tmp_path):
    def program():
        kept = [pool.malloc(4 * MiB) for _ in range(2000)][::2]
        return kept, pool.malloc(4000 * MiB)

    pool = host.pool(limit="8GiB")
    first, _, rest = at_failure(pool, tmp_path, program).partition("\n")
    assert "already needed 7.81 GiB of 8.00 GiB part-way through" in first
    assert "it may need more, whatever the setting" in first
    assert "virtual" not in first
    assert 'gets past that request with `growth="virtual"`.' in rest
    assert "nothing shows that it would finish" in rest


@pytest.mark.growth("chunks")
def test_it_says_when_no_policy_could_have(host, tmp_path):
    pool = host.pool(limit="100MiB")
    text = at_failure(pool, tmp_path, lambda: [pool.malloc(60 * MiB) for _ in "ab"])
    assert "come to 120 MiB, and the limit was 100 MiB, so no policy" in text
    assert 'limit="121MiB"' in text


def test_it_blames_the_caller_of_a_library_that_is_outside_site_packages(
    host, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(__path__=["/opt/torch"]))
    pool, code = host.pool(limit="1MiB"), compile("malloc(1 << 30)", "/opt/torch/nn.py", "eval")
    text = at_failure(pool, tmp_path, lambda: eval(code, {"malloc": pool.malloc}))
    assert re.search(r"asking for 1.00 GiB at \S*test_report.py:", text)


@pytest.mark.growth("chunks")
def test_it_says_when_enough_was_free_but_in_pieces(host, tmp_path):
    pool = host.pool(limit="64MiB", chunk_size="64MiB")
    kept = [pool.malloc(4 * MiB) for _ in range(16)][::2]
    text = at_failure(pool, tmp_path, lambda: (kept, pool.malloc(8 * MiB)))
    assert "Enough was free in all, but the largest free block was only 4.00 MiB." in text


@pytest.mark.growth("chunks")
def test_advice_on_a_snapshot_with_no_events(host, tmp_path):
    pool = host.pool(preallocate="200MiB")
    _kept = pool.malloc(60 * MiB)
    pool.snapshot().save(tmp_path / "s.pickle")
    text = report(tmp_path / "s.pickle", tmp_path)
    assert text.startswith("The snapshot shows one moment, at which 200 MiB was reserved for 60.0")
    assert "Record events with `pool.record_events()`" in text
    assert "peak" not in text


@pytest.mark.growth("chunks")
def test_graphs_with_no_pool_id_are_pointed_out(host, cp, tmp_path):
    pool = host.current_pool()
    graphs = [host.captured(lambda: pool.malloc(60 * MiB).ptr) for _ in range(3)]
    pool.snapshot().save(tmp_path / "s.pickle")
    text = report(tmp_path / "s.pickle", tmp_path)
    assert f"{len(graphs)} graphs have no pool id" in text
    assert text.startswith("Memory is high because graphs had frozen 180 MiB")


@pytest.mark.growth("chunks")
def test_it_blames_graphs(host, cp, tmp_path):
    pool = host.current_pool(limit="100MiB")
    with allocator.capture() as graph:
        pool.malloc(60 * MiB)
    text = at_failure(pool, tmp_path, lambda: pool.malloc(60 * MiB))
    assert "Without the 60.0 MiB that graphs froze there was room" in text
    graph.close()


def test_a_trace_under_other_settings(tmp_path):
    steps = [step for n in range(40, 60) for step in (("a", n * MiB), "a")]
    log = write_log(tmp_path / "t.csv", *steps)
    assert 'with `release="adaptive"` peaks at' in report(log, tmp_path, "--release", "never")
    assert "in the replay, asking for 51.0 MiB" in report(log, tmp_path, "--limit", "50MiB")


@pytest.mark.growth("chunks")
def test_nothing_to_show(host, tmp_path):
    (tmp_path / "t.csv").write_text(HEADER)
    host.pool().snapshot().save(tmp_path / "s.pickle")
    assert report(tmp_path / "t.csv", tmp_path).startswith("No array was live during the recorded")
    assert report(tmp_path / "s.pickle", tmp_path).startswith("The snapshot shows one moment")


def test_code_is_shown_as_code(tmp_path):
    report(write_log(tmp_path / "t.csv", ("a", 90 * MiB)), tmp_path, "--limit=50MiB")
    assert "<code>limit=&#34;91MiB&#34;</code>" in (tmp_path / "r.html").read_text()


def test_it_does_not_overwrite_its_input(tmp_path):
    log = write_log(tmp_path / "t.csv", ("a", 8))
    assert "would overwrite the input" in refusal("report", log, "-o", log)
    assert log.read_text().startswith(HEADER)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a file's report. It must load nothing else, and raise no error or dialog."""
    page, unwanted = browser.new_page(offline=True), []
    page.on("request", lambda r: r.url.endswith("r.html") or unwanted.append(r.url))
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda happening: unwanted.append(happening))

    def open_report(path):
        report(path, tmp_path)
        page.goto((tmp_path / "r.html").as_uri())
        return page

    yield open_report
    page.close()
    assert not unwanted


def tip_over(page, selector):
    page.locator(selector).first.hover()
    assert page.locator("#tip").is_visible()
    return page.inner_text("#tip")


@pytest.mark.parametrize("sample", [RMM_SAMPLE, TORCH_SAMPLE], ids=["rmm", "torch"])
def test_the_samples_in_a_browser(opened, sample):
    page = opened(sample)
    assert page.locator("section").first.get_attribute("id") == "diagnosis"
    assert "reserved" in tip_over(page, "#timeline svg")
    assert " free at 0x" in tip_over(page, "#chunks .bar .free")
    assert page.locator("#histogram .bin").count() > 0
    page.set_viewport_size({"width": 420, "height": 800})
    page.mouse.move(0, 0)
    assert page.evaluate("document.documentElement.scrollWidth") <= 420


@pytest.mark.growth("chunks")
def test_the_chart_stacks_call_sites_and_zooms(opened, host, tmp_path):
    def program(pool, MiB):
        constant = pool.malloc(30 * MiB)
        return constant, [pool.malloc(MiB) for _ in range(20)]

    pool, path = host.pool(), "/a/very/long/path" * 9 + "/project/job.py"
    exec(compile(textwrap.dedent(inspect.getsource(program)), path, "exec"), names := {})
    with pool.record_events(call_sites=True):
        _kept = names["program"](pool, MiB)
        pool.snapshot().save(tmp_path / "s.pickle")
    page = opened(tmp_path / "s.pickle")
    svg, labels = page.locator("#timeline svg"), page.locator(".chart .x")
    svg.scroll_into_view_if_needed()
    x, y, width, _ = svg.bounding_box().values()
    page.mouse.move(x + width - 2, y + 9)
    total, *sites = page.inner_text("#tip").splitlines()
    assert "50.0 MiB live" in total
    assert [re.sub(r"…/[a-z/]{,34}/project/| in .*", "", each) for each in sites] == [
        "20.0 MiB: job.py:3",
        "30.0 MiB: job.py:2",
    ]
    whole = svg.get_attribute("viewBox"), labels.all_inner_texts()
    page.mouse.down()
    page.mouse.move(x + 0.75 * width, y + 9)
    page.mouse.up()
    left, _, shown, _ = map(float, svg.get_attribute("viewBox").split())
    assert (left, shown) == pytest.approx((750_000, 250_000), rel=0.02)
    assert labels.all_inner_texts() != whole[1]
    page.mouse.wheel(0, -100)
    page.wait_for_function(f"() => document.querySelector('svg').viewBox.baseVal.width < {shown}")
    page.click("#reset")
    assert (svg.get_attribute("viewBox"), labels.all_inner_texts()) == whole


@pytest.mark.growth("chunks")
def test_graphs_and_markup_in_a_browser(opened, host, cp, tmp_path):
    def program(pool, allocator, MiB):
        with allocator.capture(allocator.new_pool_id()) as graph:
            pool.malloc(4 * MiB)
        return graph, pool.malloc(5 * MiB)

    program.__code__ = program.__code__.replace(co_filename=MARKUP, co_name=MARKUP)
    pool, path = host.current_pool(), tmp_path / "<img src=x>.pickle"
    with pool.record_events(call_sites=True):
        graph, _ = program(pool, allocator, MiB)
        pool.snapshot().save(path)
    page = opened(path)
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    assert path.name in page.title()
    for section in ("#diagnosis", "#sites", "#pools"):
        assert f"in {MARKUP}" in page.inner_text(section)
    assert f"Pool {graph.pool_id}: 4.00 MiB frozen" in page.inner_text("#pools")
    assert f"in {MARKUP}" in tip_over(page, "#chunks .bar .allocated")
    assert f"used by graph {graph.id}" in tip_over(page, "#chunks .bar .frozen")


@pytest.mark.growth("chunks")
def test_the_page_does_not_grow_with_the_blocks(opened, host, tmp_path):
    pool, sizes = host.pool(chunk_size="2MiB"), random.Random(0)
    live = [pool.malloc(sizes.randint(1, 16) * KiB) for _ in range(60_000)][::2]
    pool.snapshot().save(tmp_path / "s.pickle")
    page = opened(tmp_path / "s.pickle")
    assert page.locator("*").count() < len(live) / 3
    assert "blocks from 0x" in tip_over(page, "#chunks .bar i")
    assert "smaller chunks hold" in page.inner_text("#chunks")
