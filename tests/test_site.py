"""The built site in a real browser. `make test-full` builds it first."""

import functools
import html
import http.server
import io
import json
import re
import threading
import zipfile
from pathlib import Path

import pytest
from browsing import chromium

from fla_edu import ops
from fla_edu.classroom.editions import originals

pytestmark = pytest.mark.full
ROOT = Path(__file__).parents[1]
PAGES = [
    *("" if path.stem == "index" else f"{path.stem}/" for path in sorted((ROOT / "docs").glob("*.md"))),
    *(f"lessons/{path.stem}/" for path in originals()),
    "source/",
    "source/fla_edu/ops/delta/forward/",
]
OVERFLOWS = "e => e.scrollWidth - e.clientWidth > 4"
PROSE = """() => {
    const article = document.querySelector("article").cloneNode(true);
    article.querySelectorAll("pre, code, .katex").forEach(element => element.remove());
    return article.textContent;
}"""


class UnderASubPath(http.server.SimpleHTTPRequestHandler):
    def translate_path(self, path):
        return super().translate_path(path.removeprefix("/a/course") if path.startswith("/a/course/") else "/absent")

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def address():
    assert (ROOT / "site" / "index.html").exists(), "run `make docs` first"
    handler = functools.partial(UnderASubPath, directory=ROOT / "site")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/a/course/"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, address):
    """Fails the test on a script error, a missing file, or a request to another host, which it also blocks."""
    page, faults = browser.new_page(viewport={"width": 1500, "height": 900}), []

    def foreign(route):
        faults.append(route.request.url)
        route.abort()

    page.route(lambda url: not url.startswith(address), foreign)
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("response", lambda response: response.status >= 400 and faults.append(response.url))
    yield page
    page.close()
    assert faults == []


@pytest.mark.parametrize("path", PAGES)
def test_every_formula_and_picture_renders(page, address, path):
    page.goto(address + path)
    assert page.locator(".katex-error").all_inner_texts() == []
    assert page.locator(".katex [style*='#cc0000'], .katex [style*='204, 0, 0']").count() == 0  # an unknown command
    formulas = page.locator(".arithmatex").count()
    assert page.locator(".arithmatex .katex").count() == formulas
    assert formulas > 10 or not path.startswith("lessons")
    assert [mark for mark in ("$", "\\", "```", "**", ":::", "](") if mark in page.evaluate(PROSE)] == []
    images = page.eval_on_selector_all("article img", "all => all.map(i => i.naturalWidth > 0 && i.alt.length > 30)")
    assert all(images)
    assert len(images) >= 3 or not path.startswith(("lessons", "benchmarks"))


def test_solutions_are_folded(page, address):
    page.goto(address + "lessons/02_retention/")
    solution = page.locator("details", has_text="Solution").first
    assert not solution.locator("pre").is_visible()
    solution.locator("summary").click()
    assert "tl.cumsum" in solution.locator("pre").inner_text()


def test_printed_tables_keep_their_rows_on_a_phone(page, address):
    page.set_viewport_size({"width": 400, "height": 900})
    page.goto(address + "lessons/17_retention_made_fast/")
    extra = "e => e.clientHeight / parseFloat(getComputedStyle(e).lineHeight) - e.innerText.split('\\n').length"
    tables = page.locator(".output code", has_text="tensor cores busy").all()
    assert tables and max(table.evaluate(extra) for table in tables) < 2  # lines, of its padding


def results(page, words):
    """The addresses that a search finds, from the best, and the text of their previews."""
    page.evaluate("document.querySelector('.md-search-result__list').replaceChildren()")
    field = page.locator("[data-md-component=search-query]")
    field.fill(words)
    field.press("End")
    links = page.locator(".md-search-result__link")
    links.first.wait_for()
    return links.evaluate_all("all => all.map(a => a.href)"), " ".join(links.all_text_contents())


def test_search_finds_a_definition_first(page, address):
    page.goto(address)
    first = dict.fromkeys(["tensor core", "warp", "spill", "SRAM", "GQA", "varlen"], "glossary/")
    first |= {"DeltaNet": "lessons/06", "RetNet": "lessons/02", "chunk_kda": "lessons/09"}
    first |= {"prepare_kernel": "source/fla_edu/ops/"}
    found = {words: results(page, words)[0][0].removeprefix(address) for words in first}
    assert {words: path for words, path in found.items() if not path.startswith(first[words])} == {}
    assert any("02_retention" in link for link in results(page, "ragged")[0])
    page.goto(next(link for link in results(page, "GQA")[0] if "#term" in link))
    assert "GQA" in page.locator("tr:has(:target)").inner_text()


def test_previews_have_no_solutions_and_no_tex():
    entries = json.loads((ROOT / "site" / "search" / "search_index.json").read_text())["docs"]
    text = html.unescape(" ".join(entry["title"] + entry["text"] for entry in entries))
    assert re.findall(r".{20}\\(?:\(|\[|top|beta|text).{20}", text) == []
    lesson = html.unescape(" ".join(entry["text"] for entry in entries if entry["location"].startswith("lessons/01")))
    assert "Carry z beside S" in lesson and "Divide once" not in lesson and "a column of ones in the box" not in lesson


def test_a_listing_leads_to_its_source_and_back(page, address):
    page.goto(address + "lessons/06_delta_rule/")
    page.locator("article a", has_text="prepare_kernel").first.click()  # named in the prose
    page.wait_for_url("**/source/fla_edu/ops/delta/forward/#prepare_kernel")
    page.locator("article pre a", has_text="invert").first.click()  # called in the code
    page.locator("h2#invert:target + p a", has_text="lesson 06").click()
    page.locator("p:has(:target) + .package + .more a[href$='wy/#invert']").wait_for()
    assert "def invert(" in page.locator("p:has(:target) + .package").first.inner_text()


def test_every_listing_has_a_link_and_the_source_is_whole_and_linked():
    for path in originals():
        text = (ROOT / "site" / "lessons" / path.stem / "index.html").read_text()
        assert text.count(" in its file, ") == path.read_text().count("<source of ")
    pages = {path.parent: path.read_text() for path in (ROOT / "site" / "source" / "fla_edu").rglob("index.html")}
    calls = 0
    for folder, text in pages.items():
        code = "".join(re.findall(r"(?s)<pre><code>(.*?)</code></pre>", text))
        file = ROOT / folder.relative_to(ROOT / "site" / "source").with_suffix(".py")
        assert html.unescape(re.sub("<.*?>", "", code)).split() == file.read_text().split()
        for other, name in re.findall(r'<a href="(.*?)#(\w+)">', code):
            assert f'<h2 id="{name}">' in pages[(folder / other).resolve()]
            calls += 1
    assert calls > 1000


def test_from_an_operator_to_its_figures(page, address):
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto(address + "variants/")
    page.locator("tr", has_text="chunk_kda").get_by_text("training").click()
    page.wait_for_url(re.compile("benchmarks"))  # until it has loaded, the last table is another
    table, menus = page.locator(".figures.long").last, page.locator(".choices").last
    column = "n => [...new Set([...n.querySelectorAll('tbody tr:not([hidden])')].map(r => r.cells[%d].innerText))]"
    assert table.evaluate(column % 0) == ["kda"] and len(table.evaluate(column % 1)) > 3
    menus.get_by_label("shape").select_option("long")
    assert table.evaluate(column % 1) == ["long"] and "shape=long" in page.url
    page.goto(address + "benchmarks/")
    assert page.locator(".figures").evaluate_all(f"all => all.filter({OVERFLOWS}).length") == 0


def test_a_table_keeps_its_header_and_first_columns_on_a_phone(page, address):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(address + "benchmarks/")
    table = page.locator(".figures.long").last
    table.evaluate("e => e.scrollTo(1000, 1000)")
    frame, header = table.bounding_box(), table.locator("th").last.bounding_box()
    first, second = (table.locator("tbody tr").nth(40).locator("td").nth(n).bounding_box() for n in (0, 1))
    assert table.evaluate("e => e.scrollLeft > 100 && e.scrollTop > 100") and abs(header["y"] - frame["y"]) < 3
    assert abs(first["x"] - frame["x"]) < 3 and abs(second["x"] - first["x"] - first["width"]) < 3


def test_a_lesson_on_a_phone(page, address):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(address + "lessons/06_delta_rule/")
    page.wait_for_function(
        f"""[...document.querySelectorAll("div.arithmatex")].every(
            e => ({OVERFLOWS})(e) == e.classList.contains("more-to-the-right"))"""
    )
    cued = page.locator("div.arithmatex.more-to-the-right")
    count = cued.count()
    cued.first.evaluate("e => e.scrollTo(2000, 0)")
    page.wait_for_function(f"document.querySelectorAll('div.arithmatex.more-to-the-right').length == {count - 1}")
    size = "e => getComputedStyle(e).fontSize"
    assert len({page.locator(x).first.evaluate(size) for x in ("details pre > code", "article > div pre > code")}) == 1
    page.locator("img.figure").first.click()
    assert page.url.endswith(".png")


def test_the_downloads(page, address):
    page.goto(address)

    def archive(text):
        link = page.get_by_role("link", name=text, exact=True).evaluate("a => a.href")
        return zipfile.ZipFile(io.BytesIO(page.request.get(link).body()))

    assert {"fla_edu/notebooks/00_triton.ipynb", "fla_edu/docs/glossary.md"} < {*archive("the wheel").namelist()}
    for text, solutions in ("an archive", True), ("one without solutions", False):
        lesson = archive(text).read("fla_edu_lessons/00_triton.ipynb")
        assert (b"<summary>Solution" in lesson) == solutions and b"%pip install" in lesson
    assert "%pip install" in page.request.get(address + "lessons/02_retention.ipynb").text()


def test_dark_mode(page, address):
    page.goto(address)
    ground = "getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]"
    assert int(page.evaluate(ground)) > 200
    page.locator("label[title='Switch to dark mode']").click()
    page.wait_for_function(f"{ground} < 60")


def test_the_api_page_has_every_operator(page, address):
    page.goto(address + "api/")
    documented = {text.strip("¶ \n") for text in page.locator("article h3").all_inner_texts()}
    assert documented == {getattr(ops, name).__name__ for name in ops.__all__}
    assert set(ops.__all__) - documented <= set(page.locator("article td code").all_inner_texts())  # the other names
    page.set_viewport_size({"width": 1280, "height": 800})
    assert page.locator(".doc-signature code").evaluate_all(f"all => all.filter({OVERFLOWS}).length") == 0
    assert page.locator(".more a", has_text="Source").count() == len(documented)


def test_a_configured_address_reaches_the_first_page_and_the_downloads(monkeypatch):
    from website import downloads

    monkeypatch.setattr(downloads, "_wheel", bytes)
    site = "https://example.org/course/"
    lesson = downloads.files(site)["lessons/01_linear_attention.ipynb"].decode()
    assert f"fla-edu[lab] @ {site}downloads/{downloads.WHEEL}" in lesson
    assert f"({site}glossary/#the-recurrence)" in lesson
    assert f"<{site}git>" in downloads.fill((ROOT / "docs" / "index.md").read_text(), f"{site}git")
