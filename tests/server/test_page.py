"""The web page, in Chromium."""

import io
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from anyreel import GenerationError
from benchmarks.server_process import wait_for

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
PATIENCE_MILLISECONDS = 120_000

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_MILLISECONDS)
    with sync_playwright() as playwright:
        yield (browser := playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET))
        browser.close()


@pytest.fixture
def visit(browser):
    """Opens a page, which must raise no error, break no security policy and ask nothing of another server."""
    contexts, faults = [], []

    def open_page(served, path="/", **options):
        contexts.append(context := browser.new_context(**options))
        context.set_default_timeout(PATIENCE_MILLISECONDS)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda ask: ask.url.removeprefix("blob:").startswith(served.url) or faults.append(ask.url))
        page.goto(served.url + path)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []


def tab_to(page, target):
    for _ in range(40):
        if target.evaluate("node => node === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail("The keyboard does not reach it.")


def press(page, name):
    tab_to(page, page.get_by_role("button", name=name, exact=True).first)
    page.keyboard.press("Enter")


def test_a_video_is_made_watched_saved_and_reused_by_keyboard_behind_a_key(serve, visit):
    served = serve(api_key="sesame")
    served.generator.gate.clear()
    page, prompt = visit(served), '<img src=x onerror="document.title=1">\nred'
    for key in ("wrong", "sesame"):
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type(f"{key}\n")
        if key == "wrong":
            expect(page.get_by_text("That key is not")).to_be_visible()
    expect(page.get_by_label("Prompt", exact=True)).to_be_focused()
    expect(page.get_by_label("Steps")).to_have_value("20")
    expect(page.locator("#upload")).to_be_hidden()
    page.keyboard.type(prompt)
    press(page, "16:9")
    tab_to(page, frames := page.locator("#num_frames"))
    page.keyboard.type("16")
    page.keyboard.press("Tab")
    expect(frames).to_have_value("17")
    tab_to(page, seed := page.get_by_label("Seed"))
    page.keyboard.type(str(2**63 - 1))
    page.keyboard.press("Control+Enter")

    card = page.get_by_role("listitem")
    expect(card).to_contain_text(re.compile(r"Denoising 45%.*left"))
    expect(card.locator("img")).to_have_js_property("naturalWidth", 8)  # The preview.
    expect(card.locator(".words")).to_have_text(prompt)
    served.generator.gate.set()
    expect(card.locator("img")).to_have_js_property("naturalWidth", 176)
    (job,) = served.jobs()
    assert job["prompt"] == prompt
    assert (job["size"], job["num_frames"], job["settings"]["seed"]) == ("176x96", 17, 2**63 - 1)

    press(page, "Play")
    wait_for(lambda: page.locator("dialog video").evaluate("video => video.currentTime > 0"))
    page.keyboard.press("Escape")
    with page.expect_download() as saving:
        press(page, "Download")
    assert saving.value.suggested_filename == f"{job['id']}.mp4"
    assert saving.value.path().read_bytes() == served.client.get(f"/v1/videos/{job['id']}/content").content

    press(page, "Reset")
    expect(seed).to_have_value("")
    press(page, "Reuse settings")
    expect(seed).to_have_value(str(2**63 - 1))
    served.generator.gate.clear()
    page.keyboard.press("Control+Enter")
    expect(card.first).to_contain_text("Denoising")
    assert served.jobs()[0]["settings"] == job["settings"]
    press(page, "Cancel")
    expect(card).to_have_count(1)
    wait_for(lambda: served.generator.cancelled)
    press(page, "Delete")
    assert len(served.jobs()) == 1
    page.keyboard.press("Enter")
    expect(page.get_by_text("Nothing here yet")).to_be_visible()


def test_on_a_phone_with_an_image_a_lora_and_errors(serve, visit, wan_from_image):
    lora = wan_from_image.with_name("ink.safetensors")
    served = serve(settings={"model": wan_from_image, "num_frames": 5}, offer_lora=[f"ink={lora}:0.5"])
    served.generator.errors.append(GenerationError("NaN in the latents."))
    page = visit(served, viewport={"width": 360, "height": 740}, is_mobile=True, has_touch=True, color_scheme="dark")
    Image.new("RGB", (30, 60), "teal").save(content := io.BytesIO(), "png")
    expect(page.locator("#upload")).to_be_visible()
    page.locator("#image").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": content.getvalue()})
    page.get_by_label("Prompt", exact=True).fill("w" * 300)
    page.get_by_role("checkbox", name="ink").check()
    page.get_by_text("More settings").tap()
    page.get_by_label("Pipeline options").fill('{"unheard_of": 1}')
    page.get_by_role("button", name="Generate").tap()
    expect(page.get_by_role("alert")).to_contain_text("no pipeline option 'unheard_of'")
    page.get_by_label("Pipeline options").clear()
    page.get_by_role("button", name="Generate").tap()
    expect(page.get_by_text("NaN in the latents.")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    (run,) = served.generator.runs
    assert (run["image"].read_bytes(), run["lora"]) == (content.getvalue(), [f"{lora}:0.5"])
    assert run["height"] > run["width"]
    page.reload()
    page.get_by_role("button", name="Reuse settings").tap()
    expect(page.locator("#image-preview")).to_have_js_property("naturalHeight", 60)
    expect(page.get_by_role("checkbox", name="ink")).to_be_checked()


def test_the_api_reference_lists_every_operation(shared, visit):
    page = visit(shared, "/docs")
    expect(page.locator("details")).to_have_count(
        sum(map(len, shared.client.get("/openapi.json").json()["paths"].values()))
    )
    page.locator("summary").first.click()
    expect(page.get_by_role("cell", name="input_reference", exact=True).first).to_be_visible()


def test_a_page_of_another_origin_submits_nothing(served, browser):
    class Blank(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n<p>")

    script = """async url => {
        const body = new FormData();
        body.append("prompt", "a");
        await fetch(url, {method: "POST", body, mode: "no-cors"}).catch(() => {});
    }"""
    with ThreadingHTTPServer(("127.0.0.1", 0), Blank) as other, browser.new_context() as context:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page = context.new_page()
        for origin, jobs in ((f"http://127.0.0.1:{other.server_port}", 0), (served.url, 1)):
            page.goto(origin)
            page.evaluate(script, f"{served.url}/v1/videos")
            assert len(served.jobs()) == jobs
        other.shutdown()
