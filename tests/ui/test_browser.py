"""The page in the Chromium on PATH."""

import io
import re
import shutil
import threading
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from tests.photos.conftest import read_files, run_cli
from tests.ui.conftest import wait_until, write_noisy_photo

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
CHROMIUM_FLAGS = "gpu", "quic", "background-networking", "component-update", "sync"  # all are disabled
TIMEOUT_MILLISECONDS = 40_000
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=TIMEOUT_MILLISECONDS)
    with playwright.sync_playwright() as driver:
        arguments = ["--no-first-run", *(f"--disable-{name}" for name in CHROMIUM_FLAGS)]
        yield driver.chromium.launch(executable_path=CHROMIUM, args=arguments)


@pytest.fixture
def page(browser, client, request):
    """The open page; an indirect parameter has its context's options. A script or policy error fails the test."""
    problems = []
    with browser.new_context(**getattr(request, "param", {})) as context:
        context.set_default_timeout(TIMEOUT_MILLISECONDS)
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
        page.goto(client.url)
        expect(page.get_by_role("slider", name="Strength")).to_be_visible()
        yield page
    assert not problems


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def wait_for_preview(page):
    expect(page.locator("#frame")).to_have_attribute("aria-busy", "false")
    expect(page.locator("#after")).to_be_visible()
    expect(page.locator("#after")).to_have_js_property("complete", True)


def add_photos(page, *paths):
    page.locator("#upload").set_input_files(paths)
    expect(page.locator("#photos")).to_contain_text(paths[-1].name)
    expect(get_button(page, "Save all")).to_be_enabled()
    wait_for_preview(page)


def drop_paths(page, *paths):
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for event_type in "dragEnter", "dragOver", "drop":
        session.send("Input.dispatchDragEvent", {"type": event_type, "x": 600, "y": 300, "data": data})


def set_control(page, label, value):
    page.get_by_role("spinbutton", name=label).fill(str(value))
    wait_for_preview(page)


def capture_frame(page):
    return np.asarray(Image.open(io.BytesIO(page.locator("#frame").screenshot())).convert("L"), float)


def locate_in_photo(page, x, y):
    """Return the fractions of the photo's width and height that are at this point of the window."""
    box = page.locator("#after").bounding_box()
    assert page.locator("#before").bounding_box() == box
    return (x - box["x"]) / box["width"], (y - box["y"]) / box["height"]


def zoom_in(page, x, y):
    initial_width = page.locator("#after").bounding_box()["width"]
    page.mouse.move(x, y)
    page.mouse.wheel(0, -150)
    wait_until(lambda: page.locator("#after").bounding_box()["width"] > 1.4 * initial_width)


def download_file(page, button_name):
    with page.expect_download() as download:
        get_button(page, button_name).click()
    return SimpleNamespace(name=download.value.suggested_filename, content=download.value.path().read_bytes())


def test_adjust_and_save(page, tmp_path):
    paths = write_noisy_photo(tmp_path / "夜 #1 100%.jpg"), write_noisy_photo(tmp_path / "b.png", width=64)
    run_cli("enhance", *paths, "-o", tmp_path / "out", "--exposure", 1.25, "--denoise", 0.33)
    expected = read_files(tmp_path / "out")
    expect(page.get_by_role("heading", name="Brighten dark photos")).to_be_visible()
    add_photos(page, *paths)
    set_control(page, "Denoise", 0.33)
    initial_brightness = capture_frame(page).mean()
    set_control(page, "Exposure", 1.25)
    assert capture_frame(page).mean() > initial_brightness + 5

    saved = download_file(page, "Save")
    assert (saved.name, saved.content) == (paths[0].name, expected[paths[0].name])
    with zipfile.ZipFile(io.BytesIO(download_file(page, "Save all").content)) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == expected
    page.locator("#photos").select_option(label="b.png")
    expect(page.locator("#after")).to_have_js_property("naturalWidth", 64)
    assert download_file(page, "Save").content == expected["b.png"]


def test_zoom_keeps_its_position_and_the_divider_stays_on_the_split(page, tmp_path, monkeypatch):
    monkeypatch.setattr("adllie.ui.server.REDUCED_SIDE", 28)
    add_photos(page, write_noisy_photo(tmp_path / "a.png"), write_noisy_photo(tmp_path / "b.png", 80, 112))
    point = 1000, 200
    expected = pytest.approx(locate_in_photo(page, *point), abs=0.005)
    for change_preview in (
        lambda: set_control(page, "Shadows", 2),
        page.get_by_label("Full-size preview").check,
        lambda: page.locator("#photos").select_option(label="b.png"),
    ):
        zoom_in(page, *point)
        expected_box = page.locator("#after").bounding_box()
        change_preview()
        wait_for_preview(page)
        assert page.locator("#after").bounding_box() == pytest.approx(expected_box, abs=0.1)
        assert locate_in_photo(page, *point) == expected

    page.locator("#divider").drag_to(page.locator("#frame"), target_position={"x": 200, "y": 100})
    frame = capture_frame(page)
    assert page.locator("#divider").bounding_box()["x"] + 20 == page.locator("#frame").bounding_box()["x"] + 200
    assert frame[:200, 190:197].mean() < 50 < 80 < frame[:200, 203:210].mean()


@pytest.mark.parametrize("page", [{"device_scale_factor": 2}], indirect=True)
def test_100_percent_shows_each_pixel_of_the_full_size_photo_on_one_screen_pixel(page, tmp_path, monkeypatch):
    monkeypatch.setattr("adllie.ui.server.REDUCED_SIDE", 28)
    add_photos(page, write_noisy_photo(tmp_path / "a.png"))
    get_button(page, "100%").click()
    expect(page.locator("#after")).to_have_js_property("naturalWidth", 56)
    page.set_viewport_size({"width": 1000, "height": 600})
    expect(page.locator("#frame")).to_have_js_property("clientWidth", 656)
    wait_until(lambda: 2 * page.locator("#after").bounding_box()["width"] == pytest.approx(56, abs=0.1))
    get_button(page, "Fit").click()
    assert page.locator("#after").bounding_box()["width"] == pytest.approx(656)


@pytest.mark.parametrize("page", [{"viewport": {"width": 390, "height": 720}, "has_touch": True}], indirect=True)
def test_phone_width_shows_the_result_and_messages_and_scrolls_from_the_preview(page, tmp_path):
    (tmp_path / "notes.jpg").write_text("text")
    add_photos(page, write_noisy_photo(tmp_path / "a.png"), tmp_path / "notes.jpg")
    expect(page.get_by_role("status").filter(has_text="it is not an image")).to_be_in_viewport(ratio=1)
    for locator in page.locator("#frame"), get_button(page, "Save"):
        expect(locator).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") == 390

    expected_box, session = page.locator("#after").bounding_box(), page.context.new_cdp_session(page)
    for event_type, y in ("touchStart", 250), ("touchMove", 200), ("touchMove", 100), ("touchCancel", None):
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": [{"x": 90, "y": y}] if y else []})
    wait_until(lambda: page.evaluate("scrollY") > 50, timeout=20)
    page.mouse.move(90, 200)
    page.mouse.wheel(0, -500)
    wait_until(lambda: page.evaluate("scrollY") == 0, timeout=20)
    assert page.locator("#after").bounding_box() == expected_box


def test_page_reconnects_and_applies_the_changes_made_meanwhile(page, tmp_path):
    add_photos(page, write_noisy_photo(tmp_path / "a.png"))
    initial_url = page.locator("#after").get_attribute("src")
    page.context.set_offline(True)
    page.get_by_role("spinbutton", name="Exposure").fill("2")
    expect(page.locator("#status")).to_contain_text("The server does not answer")
    page.context.set_offline(False)
    expect(page.locator("#after")).not_to_have_attribute("src", initial_url)
    add_photos(page, write_noisy_photo(tmp_path / "b.png"))
    expect(page.locator("#status")).to_contain_text("Drag the divider")


def test_large_photo_has_a_draft_until_it_is_done(page, library, tmp_path, monkeypatch):
    for name, value in ("library.MIN_DRAFT_PIXELS", 1), ("library.DRAFT_SIDE", 14):
        monkeypatch.setattr(f"adllie.ui.{name}", value)
    resume = threading.Event()

    def block_full_size_input(module, inputs):
        assert inputs[0].shape[-1] != 56 or resume.wait(60)

    library.engine.network.register_forward_pre_hook(block_full_size_input)
    page.locator("#upload").set_input_files(write_noisy_photo(tmp_path / "a.png"))
    expect(page.locator("#after")).to_have_js_property("naturalWidth", 14)
    expect(get_button(page, "Save")).to_be_disabled()
    resume.set()
    expect(page.locator("#after")).to_have_js_property("naturalWidth", 56)


def test_drops_are_queued_behind_an_upload_and_may_be_directories(page, tmp_path):
    (tmp_path / "trip/day").mkdir(parents=True)
    for name in "first.png", "second.png", "trip/day/third.png", "trip/.hidden.png":
        write_noisy_photo(tmp_path / name)
    for name in "clip.mp4", "notes.txt":
        (tmp_path / "trip" / name).write_text("content")
    blocked_routes = []
    page.route(re.compile("first.png"), lambda route: blocked_routes.append(route))
    drop_paths(page, tmp_path / "first.png")
    drop_paths(page, tmp_path / "second.png", tmp_path / "trip")
    expect(page.locator("#status")).to_contain_text("Adding files: 4 left")
    blocked_routes[0].continue_()
    expect(page.locator("#photos option")).to_have_text(["first.png", "second.png", "third.png"])
    expect(page.locator("#status")).to_contain_text(re.compile("notes.txt: skipped.*\nclip.mp4: .*adllie enhance"))


def test_reload_keeps_photos_selection_and_controls_and_a_double_click_removes_one(page, tmp_path):
    paths = [write_noisy_photo(tmp_path / f"{index}.png", 8, 8) for index in range(9)]
    add_photos(page, *paths[:-1])
    add_photos(page, paths[-1])
    expect(page.get_by_role("option", name="8.png", selected=True)).to_be_in_viewport(ratio=0.9)
    set_control(page, "Exposure", 1)
    page.get_by_label("Strip metadata").check()
    page.reload()
    expect(page.get_by_role("option", name="8.png", selected=True)).to_be_in_viewport(ratio=0.9)
    expect(page.get_by_label("Strip metadata")).to_be_checked()
    expect(page.get_by_role("slider", name="Exposure")).to_have_value("1")
    get_button(page, "Reset sliders").click()
    expect(page.get_by_role("spinbutton", name="Exposure")).to_have_value("0")

    get_button(page, "Remove").dblclick(delay=150)
    wait_for_preview(page)
    expect(page.locator("#photos option")).to_have_text([path.name for path in paths[:-1]])
    expect(page.get_by_role("option", selected=True)).to_have_text("7.png")


def test_names_and_errors_stay_text_and_the_page_stays_usable(page, tmp_path, monkeypatch):
    monkeypatch.setattr("adllie.ui.server.MAX_UPLOAD_BYTES", 10**7)
    monkeypatch.setattr("adllie.ui.library.MAX_PHOTO_COUNT", 2)
    (large_path := tmp_path / "<b id=injected>.tif").write_bytes(bytes(4 * 10**7))
    (invalid_path := tmp_path / "<b id=injected>&amp;.jpg").write_text("text")
    paths = [write_noisy_photo(tmp_path / name) for name in ("a.png", "b.png", "c.png")]
    page.locator("#upload").set_input_files([large_path, invalid_path, *paths])
    expect(page.locator("#photos option")).to_have_text([f"{invalid_path.name} (failed)", "a.png"])
    for text in ">.tif: the limit is 0.01 GB", "b.png, c.png: the limit is 2 photos", "&amp;.jpg: it is not an image":
        expect(page.locator("#status")).to_contain_text(text)
    expect(page.locator("#injected")).to_have_count(0)
    get_button(page, "Remove").click()
    wait_for_preview(page)


@pytest.mark.parametrize("library", ["lol"], indirect=True)
def test_weights_without_tone_mapping_offer_only_strength(page, tmp_path):
    add_photos(page, write_noisy_photo(tmp_path / "a.png"))
    expect(page.locator("input[type=range]")).to_have_count(1)
    set_control(page, "Strength", 0)
    assert download_file(page, "Save").content == (tmp_path / "a.png").read_bytes()
