"""The page of `explain`, clicked through in headless Chromium."""

import os
import shutil
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import pytest

import rteafor
from rteafor.extras.explain import changes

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


def numbers(page, selector):
    return [float(text.strip("pq %").replace("−", "-")) for text in texts(page, selector)]


def shown(number, digits=2):
    is_small = 0 < abs(number) < 10 ** (1 - digits)
    return (f"{number:#.2g}" if is_small else f"{number:z.{digits}f}").replace("-", "−")


def test_change_one_word(opened, view):
    page = opened(view.html())
    assert texts(page, "#words") == [view.summary] and texts(page, "#document") == [HOSTILE]
    assert not page.locator("img, i, h3 b").count() and page.title() != "1"
    for place, word in enumerate(view.words):
        page.locator("#words button").nth(place).click()
        for n, choice in enumerate(word["choices"]):
            page.locator("#choices button").nth(n).click()
            outcomes = [model["changes"][place][n] for model in view.models.values()]
            names = ["changed", "usual"] if n else ["usual"]
            lines = [outcome[name] for outcome in outcomes for name in names]
            assert texts(page, ".written") == [line["text"] for line in lines]
            assert texts(page, ".written .forced")[0] == choice["text"]
            marks = [line["text"][start:end] for line in lines for start, end in line["marks"]]
            assert "".join(texts(page, ".written mark")) == "".join(marks)


def test_a_card_has_two_plain_lines(opened, hf_folders, monkeypatch):
    def go_on(reader, prefixes):
        return ["-high 3.6m fans.", *[" the plan. The fans paid 6m."] * (len(prefixes) - 1)]

    monkeypatch.setattr(changes, "go_on", go_on)
    model = rteafor.load(hf_folders["bart"])
    view = rteafor.explain(model, "The mill", "A record", mistakes={"A": "One"}, max_len=5)
    page = opened(view.html())
    assert texts(page, ".written") == ["One the plan. The fans paid 6m.", "A-high 3.6m fans."]
    assert texts(page, "#outcomes dt") == ["With the mistake", "Without the mistake"]
    changed, usual = page.locator(".written").all()
    assert texts(changed, "mark") == ["One", "the", "plan", "The", "paid", "6m"]
    assert texts(usual, "mark") == ["A", "-high", "3.6m"]  # the box ends within the first word


def test_the_two_views(opened, view):
    page = opened(view.html())
    for number, model in enumerate(view.models.values()):
        page.locator("#view-models button").nth(number).click()
        kls = [x["kl"] for x in model["tokens"]]
        assert numbers(page, "#positions .kl") == pytest.approx(kls, rel=0.06)
        assert texts(page, "#positions .q") == [x["masked"] for x in model["tokens"]]
        assert f"= {shown(model['loss']['loss'], 3)}." in texts(page, "#means")[0]
        for place, token in enumerate(model["tokens"]):
            page.locator("#positions button").nth(place).click()
            bars = sorted(token["bars"], key=lambda bar: -bar["p"] - bar["q"])
            assert texts(page, "#bars .name") == [bar["name"] for bar in bars]
            assert texts(page, "#bars b") == [x["name"] for x in bars if x["id"] == token["id"]]
            for name in "pq":  # however small a chance is, it has two digits
                chances = [100 * bar[name] for bar in bars]
                assert numbers(page, f".chance.{name}") == pytest.approx(chances, rel=0.06, abs=0)
            nll = (token["nll_p"] + token["nll_q"]) / 2
            sums = [text.rpartition("= ")[2] for text in texts(page, "#equations dd")]
            assert sums == [shown(x, 3) for x in (nll, token["kl"], nll + 0.04 * token["kl"])]


def test_the_search(opened, view):
    page, model = opened(view.html()), next(iter(view.models.values()))
    first_overtaking = next(step for step in model["steps"] if step["has_new_leader"])
    assert texts(page, "#notes li") == first_overtaking["notes"]
    page.locator("#step").fill("1")
    for step in model["steps"]:
        scores = [x["score"] for x in step["candidates"]]
        found = numbers(page, "#candidates td:nth-child(2)")
        assert found == pytest.approx(scores, abs=0.006) and len(set(found)) == len(set(scores))
        beams = [text.replace("␣", " ") for text in texts(page, ".beam b")]
        assert beams == [x["word"] for x in step["candidates"] if x["fate"] == "beam"]
        assert texts(page, "#candidates small") == [x["reason"] for x in step["candidates"]]
        assert texts(page, "#notes li") == step["notes"]
        page.locator("#forward").evaluate("button => button.click()")
    assert texts(page, "#pool td")[0].replace("</s>", "").split() == model["written"].split()
    pool = numbers(page, "#pool td:nth-child(2)")
    assert len(set(pool)) == len(pool) == 4
    page.click("#next-ban")
    assert page.locator(".banned").count()


def test_the_search_does_not_open_on_a_repeated_bos(opened, hf_folders):
    summarizer = rteafor.load(hf_folders["bart"])
    [bos] = summarizer.tokenizer.bos
    summarizer.search = replace(summarizer.search, forced_bos=bos)
    summarizer.model.head.bias[bos] = 3
    view = rteafor.explain(summarizer, "The mill in York shut.", "Mill", min_len=20, max_len=24)
    steps = view.models["the model"]["steps"]
    first_overtaking = next(step for step in steps if step["has_new_leader"])
    assert "<s> <s>" in first_overtaking["notes"][0]

    [note] = texts(opened(view.html()), "#notes li")
    assert note.startswith("A beam overtakes") and "<s> <s>" not in note


def test_after_back_the_slider_and_the_step_agree(opened, view):
    page = opened(view.html())
    page.locator("#step").fill("9")
    page.goto("about:blank")
    page.go_back()
    page.wait_for_timeout(200)  # a browser restores a form's values only after the page has loaded
    assert texts(page, "#step-name")[0].startswith(f"Step {page.input_value('#step')} of")


def test_it_stands_alone(opened, view):
    page = opened(view.html())
    assert texts(page, "#models dt") == list(view.models)
    assert all("million weights" in text for text in texts(page, "#models dd"))
    assert page.locator("section > h2 + .look").count() == page.locator("section").count() == 3
    assert texts(page, "#choices [aria-pressed=true] small") == ["a runner-up"]


LOWEST_CONTRAST = """() => {
  const rgba = (css) => [...css.match(/[\\d.]+/g).map(Number), 1].slice(0, 4);
  const over = ([r, g, b, alpha], under) => [r, g, b].map((x, i) => alpha * x + (1 - alpha) * under[i]);
  const behind = (e) => (e ? over(rgba(getComputedStyle(e).backgroundColor), behind(e.parentElement)) : [255, 255, 255]);
  const opacity = (e) => (e ? getComputedStyle(e).opacity * opacity(e.parentElement) : 1);
  const linear = (x) => (x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4);
  const light = (rgb) => 0.05 + [0.2126, 0.7152, 0.0722].reduce((sum, w, i) => sum + w * linear(rgb[i] / 255), 0);
  const withText = [...document.querySelectorAll("main *")].filter((e) => [...e.childNodes].some((x) => x.nodeType === 3 && x.data.trim()));
  return Math.min(...withText.map((e) => {
    const ink = over([...rgba(getComputedStyle(e).color).slice(0, 3), opacity(e)], behind(e));
    const ratio = light(ink) / light(behind(e));
    return Math.max(ratio, 1 / ratio);
  }));
}"""  # noqa: E501


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_enough_contrast(opened, view, scheme):
    page = opened(view.html(), color_scheme=scheme)
    page.locator("#next-ban").evaluate("button => button.disabled = true")
    assert page.evaluate(LOWEST_CONTRAST) >= 4.5


def test_it_works_from_the_keyboard_and_fits_a_dark_phone(opened, view):
    page = opened(view.html(), viewport={"width": 340, "height": 700}, color_scheme="dark")
    place, _ = view.opening
    arrow, place = ("ArrowLeft", place - 1) if place else ("ArrowRight", 1)
    for key in "Tab", "Tab", arrow, "Tab", *["ArrowRight"] * 4:
        page.keyboard.press(key)
    true_word = view.words[place]["choices"][0]["text"]
    assert texts(page, "#words [aria-pressed=true]") == [true_word]
    assert texts(page, ".written .forced") == ["<mask>", true_word] * 2
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(21, 23, 27)"


def test_two_pages_in_a_notebook_leave_each_other_alone(opened, view):
    page = opened(f"<meta charset=utf-8><link rel=icon href=data:,>{view._repr_html_() * 2}")
    first, second = (page.frame_locator("iframe").nth(n) for n in (0, 1))
    before = texts(second, ".written")
    first.locator("#words button[aria-pressed=false]").first.click()
    assert texts(second, ".written") == before != texts(first, ".written") and len(before) == 4


def test_a_small_number_has_the_same_digits_everywhere(opened, view):
    view = deepcopy(view)
    model = next(iter(view.models.values()))
    for token in model["tokens"]:
        token["kl"] = 0.00016
    for step in model["steps"]:
        for candidate in step["candidates"]:
            candidate["pool_score"] = -0.0069
    page = opened(view.html())
    page.locator("#step").fill(str(len(model["steps"])))
    assert set(texts(page, "#pool td:nth-child(2)")) == {"−0.0069"}
    assert set(texts(page, "#positions .kl")) == {"0.00016"}
    assert texts(page, "#equations dd")[1].endswith("= 0.00016")


def test_a_button_that_leads_nowhere_is_off_and_every_ban_is_explained(opened, view):
    view = deepcopy(view)
    model = next(iter(view.models.values()))
    model["first_shown"] = 3
    for number, step in enumerate(model["steps"], 1):
        step["has_new_leader"] = number == 3
    page = opened(view.html())
    assert page.input_value("#step") == "3" and page.is_disabled("#next-leader")
    page.click("#forward")
    page.click("#next-leader")
    assert page.input_value("#step") == "3"
    assert "banned until a summary has 20 tokens" in texts(page, "#rules")[0]


@pytest.mark.parametrize("width", [320, 390])
def test_the_candidates_get_the_room_on_a_phone(opened, view, width):
    page = opened(view.html(), viewport={"width": width, "height": 700})
    for number in 2, 10, 21:
        page.locator("#step").fill(str(number))
        assert page.locator("#candidates td").first.bounding_box()["width"] > 0.45 * width


def test_on_a_phone_the_bars_are_close_to_each_position(opened, view):
    view = deepcopy(view)
    model = next(iter(view.models.values()))
    model["tokens"] = [*model["tokens"] * 5, model["tokens"][0] | {"kl": 99}]
    page = opened(view.html(), viewport={"width": 390, "height": 700})

    def distance():
        pressed = page.locator("#positions [aria-pressed=true]").bounding_box()
        return page.locator("#bars").bounding_box()["y"] - pressed["y"]

    assert 0 < distance() < 400  # it opens on the last, which must be in sight
    for place in 0, len(model["tokens"]) // 2:
        page.locator("#positions button").nth(place).click()
        assert 0 < distance() < 400


@pytest.mark.parametrize("width", [390, 1000])
def test_the_arrow_stays_in_its_place(opened, view, width):
    page = opened(view.html(), viewport={"width": width, "height": 700})
    places = set()
    for number in range(1, 21):
        page.locator("#step").fill(str(number))
        places.add(page.locator("#forward").bounding_box()["x"])
    assert len(places) == 1
