import json
import os
import shutil

import numpy as np
import pytest
from toy_maps import HOSTILE, toy_maps

from aiayn.analysis.maps import AttentionMaps
from aiayn.errors import UserError


def test_the_decoders_keys_are_its_inputs():
    maps = toy_maps(["a", "</s>"], ["x", "y", "</s>"])
    assert maps.labelled("decoder")[1:] == (["x", "y", "</s>"], ["<s>", "x", "y"])
    assert maps.labelled("cross")[1:] == (["x", "y", "</s>"], ["a", "</s>"])
    assert repr(maps) == "AttentionMaps(encoder=[2, 4, 2, 2], decoder=[3, 4, 3, 3], cross=[3, 4, 3, 2])"


@pytest.mark.parametrize(("length", "megabytes"), [(60, 1), (150, 5)])
def test_a_base_models_viewer_is_small(length, megabytes):
    maps = toy_maps(length, length, (6, 6), 8)
    assert maps._repr_html_() == maps.to_html()
    assert len(maps.to_html().encode()) < megabytes * 1e6


def test_the_html_reads_the_same_in_any_charset():
    assert toy_maps(HOSTILE, HOSTILE).to_html().isascii()


@pytest.mark.parametrize(("layers", "heads", "limit"), [(6, 8, 288), (1, 1, 512)])
def test_too_long_an_input_is_refused_with_the_limit(layers, heads, limit):
    def maps(length):
        weights = np.broadcast_to(np.float32(0), (layers, heads, length, length))
        return AttentionMaps(weights, weights, weights, ["a"] * length, ["b"] * length)

    maps(limit).to_html()
    with pytest.raises(UserError, match=f"too long to draw.* {limit} a side"):
        maps(limit + 1).to_html()
    shown = maps(limit + 1)._repr_html_()
    assert "too long to draw" in shown and "\n" not in shown


@pytest.fixture(scope="module")
def browser():
    from selenium import webdriver

    driver = shutil.which("chromedriver")
    assert driver, "these tests need Chromium and chromedriver; on Debian: apt-get install chromium chromium-driver"
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), "disable-sync", "disable-dev-shm-usage", "window-size=1100,1500"]:
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    # Given a driver, Selenium does not start its manager, which downloads and reports.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


class Viewer:
    def __init__(self, browser, host):
        self.browser, self.root = browser, host.shadow_root

    def all(self, selector):
        return self.root.find_elements("css selector", selector)

    def texts(self, selector):
        return [element.get_property("textContent") for element in self.all(selector)]

    def click(self, selector, index=0):
        self.all(selector)[index].click()

    def act(self):
        from selenium.webdriver import ActionChains

        return ActionChains(self.browser, duration=0)

    def picture(self):
        return self.browser.execute_script("return arguments[0].toDataURL()", *self.all(".plot canvas"))

    def opacity(self):
        script = """const [c] = arguments, {data} = c.getContext("2d").getImageData(0, 0, c.width, c.height);
            return [c.height, [...data.filter((_, index) => index % 4 == 3)]]"""
        height, values = self.browser.execute_script(script, *self.all(".plot canvas"))
        return np.reshape(values, (height, -1)) / 255

    def style(self, selector, name):
        return self.all(selector)[0].value_of_css_property(name)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page and gives its viewers. Afterwards it must have logged no error and requested only itself."""
    page = tmp_path / "page.html"

    def show(html):
        page.write_text(html, "utf-8")
        browser.get(page.as_uri())
        return [Viewer(browser, host) for host in browser.find_elements("css selector", "[data-kinds]")]

    browser.get("about:blank")
    browser.get_log("performance")
    yield show
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    requests = {event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"}
    assert requests == {page.as_uri()}


@pytest.mark.extras
def test_each_choice_changes_the_lines(show):
    [viewer] = show(toy_maps().to_html())
    pictures = [viewer.picture()]
    for choice in [(".layer", 1), (".thumb", 6), (".head", 0), (".kinds button", 2), (".query button", 3), (".all", 0)]:
        viewer.click(*choice)
        pictures.append(viewer.picture())
    assert len(set(pictures)) == len(pictures)


@pytest.mark.extras
def test_a_line_joins_its_query_to_its_key(show):
    maps = toy_maps()
    maps.cross[2, 1, 3] = np.eye(7)[6]
    [viewer] = show(maps.to_html())
    for choice in [(".kinds button", 2), (".thumb", 2 * 4 + 1), (".query button", 3)]:
        viewer.click(*choice)
    rows = viewer.opacity().reshape(7, 20, -1).sum(1)
    assert [list(np.flatnonzero(rows[:, x])) for x in (4, -5)] == [[3], [6]]
    assert viewer.texts(".reading") == ["▁t3  →  </s> 100%"]


@pytest.mark.extras
def test_the_heat_map_shows_the_weights(show):
    from selenium.webdriver import Keys

    maps = toy_maps()
    [viewer] = show(maps.to_html())
    viewer.click(".views button", 1)
    for index, kind in enumerate(["encoder", "decoder", "cross"]):
        weights, queries, keys = maps.labelled(kind)
        viewer.click(".kinds button", index)
        viewer.click(".thumb", 4 + 2)
        np.testing.assert_allclose(viewer.opacity(), weights[1, 2], atol=0.006)
        assert (viewer.texts(".query button"), viewer.texts(".key button")) == (queries, keys)
    viewer.act().key_down(Keys.SHIFT).click(viewer.all(".thumb")[4]).key_up(Keys.SHIFT).perform()
    np.testing.assert_allclose(viewer.opacity(), maps.cross[1, [0, 2]].mean(0), atol=0.006)
    viewer.act().move_to_element(*viewer.all(".plot canvas")).perform()
    assert viewer.texts(".reading")[0].startswith("▁t2  →  ▁s3 ")


@pytest.mark.extras
def test_the_keyboard_does_what_the_pointer_does(show):
    from selenium.webdriver import Keys

    [viewer] = show(toy_maps().to_html())
    viewer.click(".thumb", 4 + 1)
    whole = viewer.picture()
    viewer.act().move_to_element(viewer.all(".query button")[2]).perform()
    pointed = viewer.picture()
    viewer.act().move_to_element(*viewer.all(".chosen")).perform()
    assert viewer.picture() == whole != pointed

    [viewer] = show(toy_maps().to_html())
    viewer.act().send_keys(Keys.TAB * 6, Keys.DOWN * 2, Keys.RIGHT * 2, Keys.ENTER).perform()
    assert viewer.picture() == whole
    viewer.act().send_keys(Keys.TAB, Keys.DOWN * 2).perform()
    assert viewer.picture() == pointed
    viewer.act().send_keys(Keys.ESCAPE).perform()
    assert viewer.picture() == whole


@pytest.mark.extras
def test_viewers_disturb_neither_each_other_nor_are_disturbed_by_the_page(show):
    html, other = toy_maps().to_html(), toy_maps(3, 3, (0, 1), heads=1).to_html()
    style = "<style>* { letter-spacing: 9px !important } button, canvas { display: none !important }</style>"
    first, twin, third = show(f"{style}<div>{html}</div><div>{html}{other}</div>")
    before = [viewer.picture() for viewer in (first, twin, third)]
    twin.click(".thumb", 5)
    assert [viewer.picture() in before for viewer in (first, twin, third)] == [True, False, True]
    assert first.style(".query span", "letter-spacing") == "normal"
    assert third.texts(".kinds button") == ["Decoder self-attention", "Cross-attention"]


@pytest.mark.extras
def test_it_starts_when_a_notebook_inserts_it(show, browser):
    show("<div id=cell></div>")
    for _ in range(2):  # as when a cell runs again
        script = "cell.replaceChildren(document.createRange().createContextualFragment(arguments[0]))"
        browser.execute_script(script, toy_maps().to_html())
        assert Viewer(browser, browser.find_element("css selector", "[data-kinds]")).opacity().any()


@pytest.mark.extras
def test_tokens_stay_text(show, browser):
    [viewer] = show(toy_maps(HOSTILE, HOSTILE).to_html())
    assert viewer.texts(".query button") == viewer.texts(".key button") == HOSTILE
    viewer.click(".query button", HOSTILE.index("<b>"))
    assert viewer.texts(".reading")[0].startswith("<b>")
    assert "$x$" not in browser.execute_script("return document.body.textContent")  # which is what MathJax reads


@pytest.mark.extras
def test_it_is_dark_with_the_system_as_a_file_and_with_the_page_in_a_notebook(show, browser):
    def is_white(viewer):
        return viewer.style(".viewer", "background-color") == "rgba(255, 255, 255, 1)"

    html = toy_maps().to_html()
    for scheme in ("dark", "light"):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        assert is_white(*show(html)) == (scheme == "light")
        [viewer] = show(f"<div>{html}</div>")
        assert is_white(viewer)
    browser.execute_script("document.body.style.color = '#eee'")
    assert not is_white(viewer)
