"""The page, in Chromium."""

import csv
import functools
import http.server
import itertools
import json
import math
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from leaderboard_files import build, chromium, follow, minimal_cell, minimal_results
from qbench.store.results import load_results
from sample_results import awkward_results, sample_results, troubled_results
from suite_files import FIDELITY, write_suite

pytestmark = pytest.mark.slow

PHONE = {"width": 320, "height": 640}
NAMES = ["<script>", "</script>", "<!--<script>", "a|b", "=1+1", '"><img src=x>', "__proto__", "a&b#c=d", "x" * 200]


def sized(scheme, kl, megabytes, speed, **fields):
    figures = {"weight_bytes": megabytes * 10**6, "decode_tps": (speed, speed - 1, speed + 1)}
    return minimal_cell(scheme, (kl, kl - 0.05, kl + 0.05), metrics=figures, **fields)


def machine(cpu, cells):
    return minimal_results(cells, environment={"cpu": cpu, "threads": 2})


TWO_MACHINES = [
    machine("Zen", [sized("q10", 0.1, 900, 10), sized("q2", 0.12, 80, 30), sized("big", 0.1, 2000, 5, model="n")]),
    machine(
        "Arm",
        [
            sized("gguf", 0.5, 100, 99, protocol={"scheme": {"runtime": "llama.cpp"}}),
            minimal_cell("broken", status="error", reason="killed for memory"),
        ],
    ),
]


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def visit(browser, tmp_path):
    """Builds a site and opens it. Any script error, and any request but for the page itself, fails the test."""
    context, faults, pages = browser.new_context(viewport={"width": 1280, "height": 900}), [], set()
    context.set_default_timeout(15_000)
    context.on("request", lambda request: request.url.partition("#")[0] in pages or faults.append(request.url))

    def open_site(*results, viewport=None, address=None):
        build(tmp_path, *results)
        page, address = context.new_page(), address or (tmp_path / "site" / "index.html").as_uri()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: faults.append(message.text))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        if viewport:
            page.set_viewport_size(viewport)
        pages.add(address)
        page.goto(address)
        return page

    yield open_site
    context.close()
    assert faults == []


def schemes(page):
    return page.locator(".row .open").all_text_contents()


def ranks(page):
    return page.locator(".row .rank").all_text_contents()


def open_row(page, position):
    page.locator(".open").nth(position).click()
    panel = page.locator(".row").nth(position).locator("+ .more .panel")
    panel.wait_for()
    return panel


def tab_to(page, selector, key="Tab"):
    for _ in range(60):
        page.keyboard.press(key)
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") != "none"
            return
    pytest.fail(f"Tab does not reach {selector}")


def test_rows_are_ranked_within_groups_and_speed_within_machines(visit):
    page = visit(*TWO_MACHINES)
    assert schemes(page) == ["q10", "q2", "gguf", "big", "broken"]
    assert ranks(page) == ["1 tie", "1 tie", "3", "1", "\N{EN DASH}"]
    assert "killed for memory" in page.locator(".row").last.inner_text()
    page.get_by_role("button", name="decode tok/s").click()
    assert schemes(page) == ["gguf", "q2", "q10", "big", "broken"]
    assert ranks(page)[:4] == ["1", "1", "2", "1"]
    titles = page.locator(".group").all_text_contents()
    assert ["Arm, 2 threads" in titles[0], "Zen, 2 threads" in titles[1], titles[3].strip()] == [1, 1, "Not ranked"]


def test_every_column_sorts_both_ways(visit):
    page = visit(*TWO_MACHINES)
    expected = {
        "scheme": ("big broken gguf q2 q10", "q10 q2 gguf broken big"),
        "size": ("q2 gguf q10 big broken", "big q10 gguf q2 broken"),
        "model": ("q10 q2 gguf broken big", "big q10 q2 gguf broken"),
        "runtime": ("gguf q10 q2 big broken", "q10 q2 big broken gguf"),
        "hardware": ("gguf broken q10 q2 big", "q10 q2 big gguf broken"),
    }
    for column, orders in expected.items():
        for direction, order in zip(("ascending", "descending"), orders, strict=True):
            page.click(f"#sort-{column}")
            assert schemes(page) == order.split()
            assert page.locator(f"[aria-sort={direction}]").text_content() == column
    # Out of their groups, ranks say which group they belong to.
    assert ranks(page)[1:3] == ["1 tiegroup 1", "1group 2"]


def test_filters_narrow_the_rows_and_keep_their_ranks(visit):
    page = visit(*TWO_MACHINES)
    for label, value, expected in [
        ("Model", "n", "big"),
        ("Scheme", "q2", "q2"),
        ("Runtime", "llama.cpp", "gguf"),
        ("Hardware", "Arm, 2 threads", "gguf broken"),
        ("Min size (MB)", "900", "q10 big"),
        ("Max size (MB)", "100", "q2 gguf"),
        ("Search", "ZEN m::q", "q10 q2"),
    ]:
        control = page.get_by_label(label, exact=True)
        (control.select_option if label in ("Model", "Scheme", "Runtime", "Hardware") else control.fill)(value)
        assert schemes(page) == expected.split()
        page.click("#clear")
        assert page.inner_text("#count") == "5 rows"
    page.select_option("#runtime", "llama.cpp")
    page.reload()  # the address holds the view
    assert (schemes(page), ranks(page), page.input_value("#runtime")) == (["gguf"], ["3"], "llama.cpp")
    page.fill("#max", "0")
    assert "No row matches" in page.inner_text("#rows")


def test_a_nonsensical_address_shows_the_default_view(visit):
    page = visit(*TWO_MACHINES)
    page.goto(f"{page.url}#by=x&sort=__proto__&model=gone&page=-9&max=big")
    page.reload()
    assert (len(schemes(page)), page.inner_text("#count")) == (5, "5 rows")


def test_a_row_opens_to_its_plan_provenance_and_command(visit):
    results = sample_results()
    results.resolved_suite = {"models": [{"path": "org/SmolLM2-135M", "name": "SmolLM2-135M"}]}
    page = visit(results)
    page.select_option("#model", "SmolLM2-135M")
    panel = open_row(page, schemes(page).index("q4_k_m"))
    for words in ("layers.{0-29}.mlp.up_proj", "q5_0 (fell back from q4_k)", "2.13.0", results.created, "kl_p99"):
        assert words in panel.inner_text()
    command = panel.locator("pre").text_content()
    assert 'schemes = ["q4_k_m"]\n' in command
    panel.get_by_role("button", name="Copy").click()
    panel.get_by_role("button", name="Copied").or_(panel.get_by_role("button", name="Selected")).wait_for()
    page.click(".opened .size")
    assert page.locator(".panel").count() == 0


def test_names_stay_text(visit):
    cells = [minimal_cell(name, 1, model=name, head=name, protocol={"scheme": {"runtime": name}}) for name in NAMES]
    page = visit(minimal_results(cells, suite="</script>", environment={"cpu": "<b>"}), awkward_results())
    scripts = page.locator("script").count()
    assert {*NAMES, "<script>alert(1)</script>", "two\\u{a}lines"} <= set(schemes(page))
    page.evaluate("document.querySelectorAll('.open').forEach((button) => button.click())")
    page.locator(".panel").nth(len(schemes(page)) - 1).wait_for()
    assert page.locator("script").count() == scripts
    assert page.locator("img, u, .panel b, .panel i, #rows script").count() == 0
    for name in NAMES:
        page.select_option("#model", value=name)
        assert schemes(page) == [name]
        page.locator(".panel").get_by_text(f"{name}::{name}", exact=True).wait_for()


def test_the_keyboard_alone_filters_sorts_opens_and_turns_pages(visit):
    page = visit(machine("Zen", [sized(f"s{n}", 1 + n, 1 + n, 5) for n in range(250)]))
    tab_to(page, "#search")
    page.keyboard.type("s1")
    assert page.inner_text("#count").startswith("111 of 250 rows")
    tab_to(page, "#sort-size")
    page.keyboard.press("Enter")
    page.keyboard.press("Space")  # the title keeps the focus, though the table is drawn anew
    assert schemes(page)[:2] == ["s199", "s198"]
    tab_to(page, ".open")
    page.keyboard.press("Enter")
    page.locator(".panel").wait_for()
    tab_to(page, ".copy")
    page.keyboard.press("Escape")
    assert page.locator(".panel").count() == 0
    assert page.locator(":focus").get_attribute("aria-expanded") == "false"
    tab_to(page, ".turn[value='1']", "Shift+Tab")
    page.keyboard.press("Enter")
    assert schemes(page) == [f"s{n}" for n in (*range(19, 9, -1), 1)]
    tab_to(page, "#pages .turn")
    page.keyboard.press("Enter")
    assert schemes(page)[0] == "s199"
    page.keyboard.press("Tab")
    assert page.locator("#sort-rank:focus").count() == 1  # the focus went back to the top of the table


def test_a_phone_never_scrolls_sideways_and_has_every_control(visit):
    long_names = minimal_results([minimal_cell(name, 1, model=name) for name in NAMES], environment={"cpu": "y" * 99})
    page = visit(troubled_results(), long_names, viewport=PHONE)
    page.click("#filters summary")
    for position in (0, schemes(page).index("x" * 200)):
        open_row(page, position)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    assert page.evaluate("table.parentElement.scrollWidth <= table.parentElement.clientWidth")
    assert all(control.is_visible() for control in page.locator("#controls :is(select, input, button)").all())
    page.select_option("#model", "SmolLM2-135M")
    page.select_option("#sort", "size")
    assert schemes(page)[0] == "mxfp4-int8-head"


def test_a_small_laptop_shows_every_column(visit):
    page = visit(sample_results(), viewport={"width": 1024, "height": 768})
    assert page.locator("#titles th").count() == 10
    assert page.evaluate("table.parentElement.scrollWidth <= table.parentElement.clientWidth")


def test_a_large_board_draws_one_page_and_opens_its_last_row(visit):
    def cell(n):
        row = {"shape": [2], "numel": 2, "role": "matmul", "dtype": "float32", "nbytes": 8, "reason": "量"}
        return sized(f"s{n}", 1 + n, 1, 5, plan=[row | {"name": f"w{n}"}])

    page = visit(machine("Zen", [cell(n) for n in range(1234)]))
    assert (page.inner_text("#count"), len(schemes(page))) == ("1,234 rows, showing 1 to 100", 100)
    assert (page.locator(".point").count(), "734 more rows" in page.inner_text("#plot-caption")) == (500, True)
    page.fill("#page", "99")
    page.press("#page", "Enter")
    assert page.inner_text("#count") == "1,234 rows, showing 1,201 to 1,234"
    panel = open_row(page, 33)
    assert panel.locator("td").all_text_contents() == ["w1233", "float32", "1", "2", "8", "量"]
    assert "m::s1233" in panel.inner_text()


@contextmanager
def serving(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_the_site_works_below_a_path_as_on_github_pages(visit, tmp_path):
    with serving(tmp_path) as origin:
        page = visit(*TWO_MACHINES, address=f"{origin}/site/")
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        open_row(page, 0).get_by_role("button", name="Copy").click()
        page.get_by_role("button", name="Copied").wait_for()
        assert page.evaluate("navigator.clipboard.readText()") == "qbench run llm -k m::q10 --no-cache\n"
        links = page.locator("#downloads a").evaluate_all("links => links.map((link) => link.href)")
        assert [(tmp_path / link.removeprefix(f"{origin}/")).is_file() for link in links] == [True] * 3


def test_a_column_that_mixes_groups_names_them(visit):
    page = visit(*TWO_MACHINES)
    marks = {
        row.locator(".open").text_content(): row.locator(".among").all_text_contents()
        for row in page.locator(".row").all()
    }
    assert marks["q10"] == marks["q2"] != marks["gguf"] != []
    page.select_option("#runtime", "torch")
    assert page.locator(".among").count() == 0


@pytest.mark.parametrize(("nbytes", "shown"), [(143_025_408, "143"), (142_960_000, "143"), (1_104_000_000, "1100")])
def test_a_size_limit_goes_by_the_size_shown(visit, nbytes, shown):
    page = visit(minimal_results([minimal_cell("a", 1, metrics={"weight_bytes": nbytes})]))
    page.fill("#min", shown)
    page.fill("#max", shown)
    assert schemes(page) == ["a"]
    page.fill("#min", "")
    page.fill("#max", str(float(shown) - 0.1))
    assert schemes(page) == []


def test_downloads_hold_the_rows_that_the_filter_leaves(visit, tmp_path):
    odd = [minimal_cell(name, 1, metrics={"weight_bytes": 5}) for name in (*NAMES, "_x_ *y* `z` www.a.b")]
    page = visit(sample_results(), minimal_results(odd))
    page.fill("#max", "200")
    shown = schemes(page)

    def saved(name):
        with page.expect_download() as started:
            page.get_by_role("link", name=name).click()
        return Path(started.value.path()).read_text("utf-8")

    whole, part = json.loads((tmp_path / "site/leaderboard.json").read_bytes()), json.loads(saved("JSON"))
    assert [row["scheme"] for row in part["rows"]] == shown
    assert len(odd) < len(shown) < len(whole["rows"])
    for site in (whole, part):
        plans = site.pop("plans")
        site["rows"] = {
            row["id"]: row | {"plan": row["plan"] is not None and plans[row["plan"]]} for row in site["rows"]
        }
    assert part == whole | {"rows": {name: whole["rows"][name] for name in part["rows"]}}
    lines = {line["id"]: line for line in csv.DictReader((tmp_path / "site/leaderboard.csv").read_text().splitlines())}
    assert list(csv.DictReader(saved("CSV").splitlines())) == [lines[name] for name in part["rows"]]
    spans = [token.children for token in MarkdownIt().enable("table").parse(saved("Markdown")) if token.children]
    assert {piece.type for span in spans for piece in span} == {"text"}
    assert [span[0].content for span in spans if span[0].content in shown] == shown


def test_the_address_holds_the_open_row(visit):
    cells = [sized(f"s{n}", 1 + n, 1 + n, 5) for n in range(150)]
    page = visit(machine("Zen", cells), machine("Arm", cells[140:141]))
    page.click("#next")
    for position, machine_name in ((20, "Zen"), (40, "Zen"), (41, "Arm")):  # the last two are runs of one cell
        name = schemes(page)[position]
        open_row(page, position)
        other = page.context.new_page()
        other.goto(page.url.replace("page=2&", ""))
        other.locator(".panel").wait_for()
        assert other.locator(".opened .open").all_text_contents() == [name]
        assert machine_name in other.inner_text(".opened .hardware")
        assert 0 < other.locator(".opened").bounding_box()["y"] < 900
        page.click(".opened .open")
        assert "open" not in page.url.partition("#")[2]


@pytest.mark.parametrize("cpu", ["Zen", "a wide table"])
def test_the_titles_stay_in_view(visit, cpu):
    wide = {f"{letter * 90}.acc": 0.5 for letter in "ab"} if cpu != "Zen" else {}
    page = visit(machine(cpu, [minimal_cell(f"s{n}", 1 + n, metrics=wide) for n in range(90)]))
    page.locator(".row").nth(60).evaluate("row => row.scrollIntoView()")
    assert 0 <= page.locator("#sort-scheme").bounding_box()["y"] < 100
    assert page.evaluate("document.documentElement.scrollWidth") == 1280


def test_the_plot_shows_one_group_follows_the_filter_and_opens_rows(visit):
    def dots():
        found = {}
        for point in page.locator(".point").all():
            circle = point.locator("circle")
            found[point.locator("text").text_content()] = [float(circle.get_attribute(key)) for key in ("cx", "cy")]
        return found

    figures = [("baseline", 0, 900), ("a", 1, 50), ("b", 0.1, 100), ("c", 0.01, 200), ("d", 1, 200)]
    cells = [minimal_cell(name, kl, metrics={"weight_bytes": size * 10**6}) for name, kl, size in figures]
    page = visit(minimal_results([*cells, sized("other", 0.1, 10, 5, model="n")]))
    a, b, c, d = map(dots().get, "abcd")
    assert b == pytest.approx([(a[0] + c[0]) / 2, (a[1] + c[1]) / 2])  # both axes are logarithmic
    assert (d, a[0] < c[0], a[1] < c[1]) == ([c[0], a[1]], True, True)
    assert float(page.locator("#drawing text", has_text="100").get_attribute("x")) == pytest.approx(b[0])
    assert sorted(page.locator(".leader text").all_text_contents()) == ["a", "b", "c"]
    assert "baseline (900.0 MB)" in page.inner_text("#plot-caption")
    page.fill("#max", "100")
    assert set(dots()) == {"a", "b"}
    page.select_option("#plot", "2")
    page.reload()
    assert set(dots()) == {"other"}
    page.click(".point circle")
    assert page.inner_text(".opened .open") == "other"


@pytest.mark.parametrize("width", [1280, 375])
def test_the_published_leaders_are_named_and_no_names_overlap(visit, width):
    page = visit(
        load_results(Path(__file__).parents[2] / "results/published"), viewport={"width": width, "height": 800}
    )
    for group in "123":
        page.select_option("#plot", group)
        assert page.locator(".leader text").count() == page.locator(".leader").count() > 2
        boxes = page.locator(".point text").evaluate_all("all => all.map((one) => one.getBoundingClientRect())")
        for a, b in itertools.combinations(boxes, 2):
            assert (
                max(a["left"] - b["right"], b["left"] - a["right"], a["top"] - b["bottom"], b["top"] - a["bottom"]) > -1
            )
    assert "pip install ." in page.inner_text("header")


def test_the_copied_command_gives_the_rows_kl(visit, project, cli, tmp_path):
    assert cli("run", write_suite(project, FIDELITY, schemes=["int8", "mxfp4"]), "--out", "first").code == 0
    with serving(tmp_path) as origin:
        page = visit(load_results(Path("first")), address=f"{origin}/site/")
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        open_row(page, schemes(page).index("mxfp4")).get_by_role("button", name="Copy").click()
        page.get_by_role("button", name="Copied").wait_for()
        command = page.evaluate("navigator.clipboard.readText()")
    (project / "suite.toml").unlink()
    assert cli(*follow(command, project)[1], "--out", "again").code == 0
    kl = load_results(Path("again")).cells[1].value("kl")
    assert kl == load_results(Path("first")).cells[2].value("kl") > 0
    assert math.isclose(float(page.inner_text(".opened .ranked").split()[0]), kl, rel_tol=0.005)
