"""The page in the Chromium on PATH."""

import io
import shutil
import threading
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from adllie.ui.rendering import Renderer
from tests.photos.conftest import read_files, run_cli
from tests.ui.conftest import wait_until, write_noisy_photo

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
CHROMIUM_FLAGS = "gpu", "quic", "background-networking", "component-update", "sync"  # all are disabled
TIMEOUT_MILLISECONDS = 40_000
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")]


@pytest.fixture
def page(server):
    """The open page. A request to another origin is aborted and fails the test, as does a script error."""
    problems = []
    expect.set_options(timeout=TIMEOUT_MILLISECONDS)
    with playwright.sync_playwright() as driver:
        arguments = ["--no-first-run", *(f"--disable-{name}" for name in CHROMIUM_FLAGS)]
        context = driver.chromium.launch(executable_path=CHROMIUM, args=arguments).new_context()
        context.set_default_timeout(TIMEOUT_MILLISECONDS)
        context.route(lambda url: not url.startswith(server.url), lambda r: problems.append(r.request.url) or r.abort())
        page = context.new_page()
        page.on("pageerror", problems.append)
        # The policy stops a request before the route sees it.
        page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
        page.goto(server.url)
        expect(page.get_by_label("Status")).not_to_have_value("")
        yield page
    assert not problems


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def add_photos(page, *paths):
    page.locator("#upload input[type=file]").set_input_files(paths)
    expect(page.locator("#photos")).to_contain_text(paths[-1].name)
    expect(get_button(page, "Save all")).to_be_enabled()


def get_after_image(page):
    return page.get_by_test_id("imageslider-image").nth(1)


def set_control(page, label, value):
    """Type `value`, and wait for the new preview."""
    previous_url = get_after_image(page).get_attribute("src")
    page.get_by_label(f"number input for {label}").fill(str(value))
    expect(get_after_image(page)).not_to_have_attribute("src", previous_url)
    expect(get_after_image(page)).to_have_js_property("complete", True)


def measure_preview_brightness(page):
    return np.asarray(Image.open(io.BytesIO(page.locator("#preview").screenshot())).convert("L")).mean()


def download_file(page, button_name):
    with page.expect_download() as download:
        get_button(page, button_name).click()
    return SimpleNamespace(name=download.value.suggested_filename, content=download.value.path().read_bytes())


def test_compare_adjust_and_save_without_running_the_network_again(page, library, tmp_path):
    paths = write_noisy_photo(tmp_path / "夜 #1 100%.jpg"), write_noisy_photo(tmp_path / "b.png", width=64)
    run_cli("enhance", *paths, "-o", tmp_path / "out", "--exposure", 1, "--denoise", 0.5)
    expected = read_files(tmp_path / "out")
    add_photos(page, *paths)
    library.engine = None

    set_control(page, "Denoise", 0.5)
    initial_brightness = measure_preview_brightness(page)
    page.get_by_test_id("slider").drag_to(page.locator("#preview"), target_position={"x": 100, "y": 200}, force=True)
    dragged_brightness = measure_preview_brightness(page)
    set_control(page, "Exposure", 1)
    assert initial_brightness + 5 < dragged_brightness < measure_preview_brightness(page) - 5

    saved = download_file(page, "Save")
    assert (saved.name, saved.content) == (paths[0].name, expected[paths[0].name])
    with zipfile.ZipFile(io.BytesIO(download_file(page, "Save all").content)) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == expected
    page.get_by_role("radio", name="b.png").check()
    expect(get_after_image(page)).to_have_js_property("naturalWidth", 64)
    assert download_file(page, "Save").content == expected["b.png"]


def test_large_photo_has_a_draft_until_it_is_done_then_a_reduced_or_full_preview(page, library, tmp_path, monkeypatch):
    for name, value in ("library.MIN_DRAFT_PIXELS", 1), ("library.DRAFT_SIDE", 14), ("page.REDUCED_SIDE", 28):
        monkeypatch.setattr(f"adllie.ui.{name}", value)
    resume = threading.Event()

    def block_full_size_input(module, inputs):
        assert inputs[0].shape[-1] != 56 or resume.wait(60)

    library.engine.network.register_forward_pre_hook(block_full_size_input)
    page.locator("#upload input[type=file]").set_input_files(write_noisy_photo(tmp_path / "a.png"))
    expect(get_after_image(page)).to_have_js_property("naturalWidth", 14)
    set_control(page, "Exposure", 1)
    expect(get_button(page, "Save")).to_be_disabled()
    resume.set()
    expect(get_after_image(page)).to_have_js_property("naturalWidth", 28)
    page.get_by_label("Full-size preview").check()
    expect(get_after_image(page)).to_have_js_property("naturalWidth", 56)


def test_preview_reaches_the_last_control_value_without_the_event_stream(page, tmp_path, monkeypatch):
    add_photos(page, write_noisy_photo(tmp_path / "a.png"))
    set_control(page, "Shadows", 0.5)
    page.route("**/queue/data*", lambda route: route.abort())
    exposures, resume, write_preview = [], threading.Event(), Renderer.write_preview

    def write_delayed_preview(self, source, controls, max_side):
        assert resume.wait(60)
        exposures.append(controls.exposure)
        return write_preview(self, source, controls, max_side)

    monkeypatch.setattr(Renderer, "write_preview", write_delayed_preview)
    for exposure in (1, 2, 3):
        page.get_by_label("number input for Exposure").fill(str(exposure))
    resume.set()
    wait_until(lambda: page.wait_for_timeout(10) or exposures[-1:] == [3])
    set_control(page, "Exposure", -1)


def test_zoom_survives_a_change_of_controls(page, tmp_path):
    add_photos(page, write_noisy_photo(tmp_path / "a.png"))
    set_control(page, "Shadows", 0.5)
    page.locator("#preview").hover(position={"x": 300, "y": 300})
    page.mouse.wheel(0, -100)
    set_control(page, "Shadows", 2)
    assert "scale(1.05)" in get_after_image(page).get_attribute("style")


def test_photos_can_be_dropped_anywhere_survive_a_reload_and_be_removed(page, library, tmp_path):
    content = list(write_noisy_photo(tmp_path / "a.png").read_bytes())
    script = """([content, name]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([new Uint8Array(content)], name));
        return transfer;
    }"""
    for index, selector in enumerate(["#preview", "#upload input[type=file]"]):
        transfer = page.evaluate_handle(script, [content, f"{index}.png"])
        page.locator(selector).dispatch_event("drop", {"dataTransfer": transfer})
        expect(page.get_by_role("radio", name=f"{index}.png", exact=True)).to_be_checked()
    page.reload()
    expect(page.locator("#photos label")).to_have_text(["0.png", "1.png"])
    expect(get_after_image(page)).to_have_js_property("naturalWidth", 56)
    get_button(page, "Remove").click()
    expect(page.get_by_role("radio", name="1.png")).to_be_checked()
    get_button(page, "Remove").click()
    expect(page.get_by_test_id("imageslider-image")).to_have_count(0)
    expect(get_button(page, "Save")).to_be_disabled()
    assert not read_files(library.storage.photo_directory)


def test_file_names_and_errors_stay_text(page, tmp_path, monkeypatch):
    markup = "<b id=injected>x</b> &amp; [y](z)"

    def raise_error(*arguments):
        raise OSError(markup)

    invalid_path = tmp_path / "<b id=injected>&amp;.jpg"
    invalid_path.write_text("text")
    add_photos(page, write_noisy_photo(tmp_path / "a.png"), invalid_path, write_noisy_photo(tmp_path / "b.png"))
    expect(page.locator("#photos")).to_contain_text("&amp;.jpg (failed)")
    assert "&amp;.jpg: it is not an image" in page.get_by_label("Status").input_value()
    monkeypatch.setattr("adllie.ui.rendering._encode_result", raise_error)
    get_button(page, "Save").click()
    expect(page.get_by_test_id("toast-body")).to_contain_text(markup)
    expect(page.locator("#injected")).to_have_count(0)


def test_upload_limits_are_reported_and_the_page_stays_usable(page, tmp_path, monkeypatch):
    monkeypatch.setattr("adllie.ui.request_guard.MAX_UPLOAD_BYTES", 10**7)
    monkeypatch.setattr("adllie.ui.library.MAX_PHOTO_COUNT", 1)
    (tmp_path / "large.tif").write_bytes(bytes(4 * 10**7))
    paths = [write_noisy_photo(tmp_path / name) for name in ("a.png", "b.png")]
    for files, message in ([tmp_path / "large.tif"], "the limit is 0.01 GB"), (paths, "the limit is 1 photos"):
        page.locator("#upload input[type=file]").set_input_files(files)
        expect(page.get_by_text(message).first).to_be_visible()
    add_photos(page, paths[0])


@pytest.mark.parametrize("library", ["lol"], indirect=True)
def test_weights_without_tone_mapping_offer_only_strength(page, tmp_path):
    add_photos(page, write_noisy_photo(tmp_path / "a.png"))
    expect(page.locator("input[type=range]")).to_have_count(1)
    set_control(page, "Strength", 0)
    assert download_file(page, "Save").content == (tmp_path / "a.png").read_bytes()
