"""The page of `explain`, clicked through in headless Chromium."""

import os
import shutil
from pathlib import Path

import pytest

import rteafor

pytestmark = pytest.mark.long
HOSTILE = '</script><img src=x onerror="document.title=1"> <!-- /*js*/ 😀 The mill in York shut.'


@pytest.fixture(scope="module")
def view(hf_folders):
    models = {
        "<b>one</b>": rteafor.load(hf_folders["pegasus"]),
        "two": rteafor.load(hf_folders["bart"]),
    }
    return rteafor.explain(
        models, HOSTILE, "😀 The <i>mill</i> in York shut.", min_len=20, max_len=24
    )


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which(os.environ.get("CHROMIUM", "chromium"))):
        pytest.skip("there is no chromium on PATH, and CHROMIUM names none")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        yield driver.chromium.launch(executable_path=chromium, args=quiet)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens some HTML. The test fails at any console error, or any request but for that file."""
    faults, path = [], Path(tmp_path, "page.html")

    def open_page(html, **how):
        path.write_text(html, encoding="utf-8")
        page = browser.new_page(**how)
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on("request", lambda x: x.url == path.as_uri() or faults.append(x.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    assert not faults


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def shown(number, digits=2):
    return f"{number:z.{digits}f}".replace("-", "−")


def test_change_one_word(opened, view):
    page = opened(view.html())
    assert texts(page, "#words") == [view.summary] and texts(page, "#document") == [HOSTILE]
    assert not page.locator("img, i, h3 b").count() and page.title() != "1"
    for place, word in enumerate(view.words):
        page.locator("#words button").nth(place).click()
        for n, choice in enumerate(word["choices"]):
            page.locator("#choices button").nth(n).click()
            parts = [model["changes"][place][n] for model in view.models.values()]
            start = view.summary[: word["start"]] + choice["text"]
            assert texts(page, ".written") == [start + "".join(x for x, _ in p) for p in parts]
            new = [text.lstrip() for p in parts for text, fate in p if fate == "new"]
            lost = [text for p in parts for text, fate in p if fate == "lost"]
            assert (texts(page, ".written mark"), texts(page, ".written del")) == (new, lost)


def test_the_two_views(opened, view):
    page = opened(view.html())
    for number, model in enumerate(view.models.values()):
        page.locator("#view-models button").nth(number).click()
        assert texts(page, "#positions .kl") == [shown(x["kl"]) for x in model["tokens"]]
        assert texts(page, "#positions .q") == [x["masked"] for x in model["tokens"]]
        assert f"= {shown(model['loss']['loss'], 3)}." in texts(page, "#means")[0]
        for place, token in enumerate(model["tokens"]):
            page.locator("#positions button").nth(place).click()
            for name in "pq":
                bars = zip(texts(page, "#bars .name"), texts(page, f".chance.{name}"), strict=True)
                assert {(x, f"{name} {y:.1%}") for x, y in token[f"top_{name}"]} <= set(bars)
            nll = (token["nll_p"] + token["nll_q"]) / 2
            sums = [text.rpartition("= ")[2] for text in texts(page, "#equations dd")]
            assert sums == [shown(x, 3) for x in (nll, token["kl"], nll + 0.04 * token["kl"])]


def test_the_search(opened, view):
    page, model = opened(view.html()), next(iter(view.models.values()))
    for step in model["steps"]:
        scores = sorted((x["score"] for x in step["candidates"] + step["banned"]), reverse=True)
        assert texts(page, "#candidates td:nth-child(2)") == list(map(shown, scores))
        beams = [text.replace("␣", " ") for text in texts(page, ".beam b")]
        assert beams == [x["word"] for x in step["candidates"] if x["kept"]]
        page.click("#forward")
    assert texts(page, "#pool td")[0].replace("</s>", "").split() == model["written"].split()
    page.click("#next-ban")
    banned = next(step["banned"] for step in model["steps"] if step["banned"])
    assert {text.replace("␣", " ") for text in texts(page, ".banned b")} == {
        x["word"] for x in banned
    }


def test_it_works_from_the_keyboard_and_fits_a_dark_phone(opened, view):
    page = opened(view.html(), viewport={"width": 340, "height": 700}, color_scheme="dark")
    for key in "Tab", "Tab", "ArrowLeft", "Tab", "ArrowRight":
        page.keyboard.press(key)
    assert texts(page, "#words [aria-pressed=true]") == [view.words[2]["choices"][0]["text"]]
    assert texts(page, ".written .forced") == ["<mask>"] * 2
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(21, 23, 27)"


def test_two_pages_in_a_notebook_leave_each_other_alone(opened, view):
    page = opened(f"<meta charset=utf-8><link rel=icon href=data:,>{view._repr_html_() * 2}")
    first, second = (page.frame_locator("iframe").nth(n) for n in (0, 1))
    before = texts(second, ".written")
    first.locator("#words button").first.click()
    assert texts(second, ".written") == before != texts(first, ".written") and len(before) == 2
