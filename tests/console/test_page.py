"""Tests each of the operator's workflows in Chromium, against a real monitor."""

import contextlib
import csv
import dataclasses
import json
import re
import shutil
import signal

import numpy as np
import pytest
from msgspec.structs import replace
from playwright.sync_api import expect, sync_playwright
from servers import create_certificates, is_listening
from sites import Site, run_console, store_hits
from support import mix_scene, require_programs, wait_until, write_wav

from streamspot import Hit, KeywordFolder, demo
from streamspot.audio import synthesis
from streamspot.audio.encoding import to_wav
from streamspot.audio.units import RATE_HZ
from streamspot.keywords.voices import synthesize_speech
from streamspot.messages import generate_id
from streamspot.outputs.clips import get_clip_path
from streamspot.storage.files import write_atomically

TIMEOUT_S = 60
INJECTION_NAME = "=1+1 <img src=x onerror=alert(1)>"  # both a spreadsheet formula and HTML
KEYWORD_AUDIO = mix_scene(4, (1, synthesis.generate_speech("mariina", pitch_hz=130, phone_s=0.115)))
SIREN_AUDIO = mix_scene(9, (1, synthesis.generate_siren(4, np.random.default_rng(0), period_s=2.5)))
TYPED_PHRASE = "open the window"
expect.set_options(timeout=1000 * TIMEOUT_S)


def generate_new_word(pitch_hz=125):
    """Return audio of a word that is not enrolled."""
    return mix_scene(3, (0.8, synthesis.generate_speech("ulorolemon", pitch_hz=pitch_hz)))


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    """Launch Chromium with a fake microphone that plays the new word once."""
    require_programs("chromium")
    voice_path = write_wav(tmp_path_factory.mktemp("microphone") / "voice.wav", generate_new_word())
    arguments = [
        "--use-fake-device-for-media-stream",
        "--use-fake-ui-for-media-stream",
        f"--use-file-for-fake-audio-capture={voice_path}%noloop",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=arguments)


@pytest.fixture(scope="module")
def site(tmp_path_factory, browser, synthetic_keyword):
    directory = tmp_path_factory.mktemp("site")
    KeywordFolder(directory / "keywords").save(synthetic_keyword)
    with Site(directory, directory / "keywords", ("gate", INJECTION_NAME, "roof")) as site:
        site.start().wait_until_up("gate")
        yield site


@pytest.fixture
def open_page(browser):
    """Yield a function that opens a page. Script errors and third-party requests fail the test."""
    errors = []
    with contextlib.ExitStack() as stack:

        def open_page(url, view="alerts", **context_options):
            def check_request(request):
                if url not in request.url:
                    errors.append(request.url)

            page = stack.enter_context(browser.new_context(**context_options)).new_page()
            page.set_default_timeout(1000 * TIMEOUT_S)
            page.on("pageerror", lambda error: errors.append(error.stack))
            page.on("request", check_request)
            page.goto(f"{url}/#{view}")
            return page

        yield open_page
    assert errors == []


def play_and_collect_hits(site, stream, samples):
    """Send `samples` to `stream`, and return the hits that the monitor publishes for them."""
    site.wait_until_up(stream)
    first_index = len(site.received)
    end_s = site.received[-1].audio_s + len(samples) / RATE_HZ + 1
    site.send(stream, samples)
    site.wait_for_message(
        lambda message: message.stream == stream and getattr(message, "audio_s", 0) >= end_s,
        on_poll=lambda: site.send(stream, mix_scene(0.5)),
    )
    messages = site.received[first_index:]
    return [
        message for message in messages if isinstance(message, Hit) and message.stream == stream
    ]


def trigger_hit(site, stream, samples, label):
    """Play `samples` until `label` is detected: a changed setting takes a moment to apply."""
    for _ in range(5):
        for hit in play_and_collect_hits(site, stream, samples):
            if hit.label == label:
                return hit
    pytest.fail(f"{label} was not detected on {stream}")


def is_detected(site, stream, samples, label):
    return any(hit.label == label for hit in play_and_collect_hits(site, stream, samples))


def wait_until_undetected(site, stream, samples, label):
    wait_until(lambda: not is_detected(site, stream, samples, label), TIMEOUT_S)


def locate_row(page, hit):
    return page.locator(f"#feed [data-key='{hit.id}']")


def click_button(page, name):
    page.get_by_role("button", name=re.compile(f"^{name}")).filter(visible=True).first.click()


def wait_until_connected(page):
    expect(page.locator("#summary-title")).to_contain_text("Receiving audio")


def test_new_hit_shows_spectrogram_and_plays_clip(site, open_page):
    page = open_page(site.url, timezone_id="America/New_York", locale="en-US")
    expect(page.locator("#summary-title")).to_contain_text("of 3 streams")
    hit = trigger_hit(site, "gate", KEYWORD_AUDIO, demo.WORD)
    row = locate_row(page, hit)
    expect(row).to_contain_text(re.compile(r"marina\s*gate\s*[\d:]{8} E[SD]T\s*score"))
    expect(page).to_have_title(re.compile(r"\d+ open"))
    row.click()
    expect(page.locator("#detail img")).to_have_js_property("naturalWidth", 600)
    page.get_by_label("Sound").check()
    page.evaluate("""() => {
        const { play } = HTMLMediaElement.prototype;
        HTMLMediaElement.prototype.play = function () {
            this.onplaying = () => console.log(this.currentTime);
            return play.call(this);
        };
    }""")

    def measure_playback_start_s(start_playback):
        with page.expect_console_message() as console_message:
            start_playback()
        return float(console_message.value.text)

    assert 3 < measure_playback_start_s(lambda: page.keyboard.press("Space")) < 4
    expect(page.get_by_label("Sound")).to_be_checked()
    assert measure_playback_start_s(lambda: page.keyboard.press("w")) == pytest.approx(0, abs=0.7)
    assert measure_playback_start_s(page.locator("#detail img").click) == pytest.approx(3, abs=0.7)


def test_background_page_beeps_and_notifies(site, open_page):
    page = open_page(site.url)
    page.evaluate("""() => {
        const record = (text) => document.body.append(`[${text}]`);
        document.hasFocus = () => false;
        OscillatorNode.prototype.start = OscillatorNode.prototype.stop = () => record("beep");
        window.Notification = class {
            static requestPermission = async () => "granted";
            constructor(title) { record(title); }
        };
    }""")
    page.get_by_label("Notify").check()
    page.get_by_label("Sound").check()
    wait_until_connected(page)
    trigger_hit(site, "gate", KEYWORD_AUDIO, demo.WORD)
    expect(page.locator("body")).to_contain_text(re.compile(r"\[beep\].*\[marina on gate\]"))


def test_filters_search_and_export_keep_names_as_text(site, open_page):
    siren_hit = trigger_hit(site, "gate", SIREN_AUDIO, "siren")
    keyword_hit = trigger_hit(site, INJECTION_NAME, KEYWORD_AUDIO, demo.WORD)
    page = open_page(site.url)
    siren_row = locate_row(page, siren_hit)
    keyword_row = locate_row(page, keyword_hit)
    expect(keyword_row).to_contain_text(INJECTION_NAME)

    def check_and_clear_filter(visible_row, hidden_row):
        expect(hidden_row).to_have_count(0)
        expect(visible_row).to_be_visible()
        click_button(page, "Show the live feed")
        expect(hidden_row).to_be_visible()

    page.get_by_label("Search").fill("SIR")
    check_and_clear_filter(siren_row, keyword_row)
    page.get_by_label("Label", exact=True).select_option(demo.WORD)
    check_and_clear_filter(keyword_row, siren_row)
    page.get_by_label("Stream", exact=True).select_option(INJECTION_NAME)
    check_and_clear_filter(keyword_row, siren_row)

    def download_export(format_name):
        with page.expect_download() as download:
            page.get_by_text(f"Export {format_name}").click()
        return download.value.path().read_text("utf-8-sig").splitlines()

    page.get_by_label("Search").fill("<img")
    expect(siren_row).to_have_count(0)
    page.get_by_text("Time and export").click()
    csv_rows = csv.DictReader(download_export("CSV"))
    assert {row["stream"] for row in csv_rows} == {f"'{INJECTION_NAME}"}
    json_rows = map(json.loads, download_export("JSON Lines"))
    assert {row["stream"] for row in json_rows} == {INJECTION_NAME}
    page.get_by_label("To", exact=True).fill("2020-01-01T00:00")
    expect(page.get_by_text("No hits match this filter")).to_be_visible()
    assert page.locator("img[src=x]").count() == 0


def test_verdicts_by_keyboard_and_touch_reach_other_pages(site, open_page):
    hit = trigger_hit(site, "gate", KEYWORD_AUDIO, demo.WORD)
    desktop = open_page(site.url)
    phone = open_page(site.url, viewport={"width": 360, "height": 740}, has_touch=True)
    locate_row(desktop, hit).click()
    for key, verdict in (("a", "Acknowledged"), ("c", "Confirmed"), ("u", "Open")):
        desktop.keyboard.press(key)
        expect(locate_row(phone, hit)).to_contain_text(verdict)
    locate_row(phone, hit).tap()
    phone.locator("#detail").get_by_text("Confirm").tap()
    expect(desktop.locator("#detail h2")).to_contain_text("Confirmed")
    desktop.reload()
    expect(locate_row(desktop, hit)).to_contain_text("Confirmed")
    assert phone.evaluate("document.documentElement.scrollWidth") <= 360


def test_open_count_ignores_view_and_filter(site, open_page):
    trigger_hit(site, "gate", KEYWORD_AUDIO, demo.WORD)
    page = open_page(site.url)
    page.get_by_label("Search").fill("nothing")
    expect(page.get_by_text("No hits match this filter")).to_be_visible()
    page.get_by_role("link", name="Streams").first.click()
    open_count = page.locator("#open-count")
    expect(open_count).to_be_visible()
    previous_text = open_count.inner_text()
    trigger_hit(site, "gate", KEYWORD_AUDIO, demo.WORD)
    expect(open_count).not_to_have_text(previous_text)


def test_navigation_continues_from_hit_that_left_filtered_list(site, open_page):
    trigger_hit(site, "gate", np.tile(KEYWORD_AUDIO, 3), demo.WORD)
    page = open_page(site.url)
    page.get_by_label("Verdict").select_option("open")
    rows = page.locator("#feed li")
    expect(page.locator("#filter-note")).to_be_visible()
    _, second_id, third_id, *_ = rows.evaluate_all("rows => rows.map(row => row.dataset.key)")
    rows.nth(1).click()
    page.keyboard.press("a")
    expect(page.locator(f"[data-key='{second_id}']")).to_have_count(0)
    page.keyboard.press("j")
    expect(page.locator(f"[data-key='{third_id}'] button")).to_be_focused()


@pytest.mark.parametrize(
    ("samples", "label"),
    [(KEYWORD_AUDIO, demo.WORD), (SIREN_AUDIO, "siren")],
    ids=["keyword", "event"],
)
def test_false_alarm_suppresses_sound_until_undone(site, open_page, samples, label):
    hit = trigger_hit(site, "gate", samples, label)
    page = open_page(site.url)
    locate_row(page, hit).click()
    click_button(page, "False alarm")
    expect(page.locator("#toast")).to_contain_text("Learned")
    wait_until_undetected(site, "gate", samples, label)
    locate_row(page, hit).click()
    click_button(page, "Undo")
    expect(page.locator("#toast")).to_contain_text("Correction removed")
    trigger_hit(site, "gate", samples, label)


def test_threshold_is_previewed_before_it_is_applied(site, open_page):
    trigger_hit(site, "gate", KEYWORD_AUDIO, demo.WORD)
    page = open_page(site.url, "labels")
    preview = page.locator("#preview")
    label_row = page.locator("#label-list li").first
    expect(preview).to_contain_text(re.compile(r"kept [1-9].*\s.*lost 0"))
    page.get_by_label("Streams whose threshold changes").select_option("gate")
    page.get_by_role("slider").fill("1")
    expect(preview).to_contain_text(re.compile(r"kept 0.*\s.*lost [1-9]"))
    expect(label_row).to_contain_text("3 streams · 0.50")
    click_button(page, "Apply")
    expect(label_row).to_contain_text("0.50 to 1.00")
    wait_until_undetected(site, "gate", KEYWORD_AUDIO, demo.WORD)
    page.get_by_role("slider").fill("0.5")
    expect(preview).to_contain_text(re.compile(r"added [1-9]"))
    click_button(page, "Reset to the configuration")
    expect(label_row).not_to_contain_text("1.00")
    trigger_hit(site, "gate", KEYWORD_AUDIO, demo.WORD)


def test_banner_names_down_and_silent_streams_in_every_view(site, open_page):
    page = open_page(site.url, "add", viewport={"width": 360, "height": 500})
    banner = page.locator("#streams-banner")
    gate_tile = page.locator("#stream-tiles [data-key=gate]")

    def send_until_shown(samples, locator, text, **send_options):
        def send_and_check():
            site.send("gate", samples, **send_options)
            return text in locator.inner_text()

        wait_until(send_and_check, TIMEOUT_S)

    expect(banner).to_contain_text("roof (down)")
    page.get_by_role("button", name="Enable").scroll_into_view_if_needed()
    expect(banner).to_be_in_viewport(ratio=0.9)
    send_until_shown(np.zeros(2 * RATE_HZ), banner, "gate (silent)")
    expect(page).to_have_title(re.compile("without audio"))
    banner.click()
    expect(page.locator("#stream-tiles [data-key=roof]")).to_contain_text("no audio yet")
    send_until_shown(mix_scene(1), gate_tile, "✓ OK", speed=4)
    expect(gate_tile).to_contain_text(re.compile(r"dBFS.*\s+\d+ hits? in the last hour"))


def open_keyword_form(site, open_page, name):
    page = open_page(site.url, "add")
    page.get_by_label("Name", exact=True).fill(name)
    page.get_by_label("Use the verifier").uncheck()
    return page


def check_keyword_lifecycle(site, page, name, trial_path, samples):
    """Create and test the keyword, enable it on one stream only, and delete it."""
    click_button(page, "Create the keyword")
    expect(page.locator("#draft-result")).to_contain_text("ready to test")
    page.locator("#upload-trial").set_input_files(write_wav(trial_path, samples))
    expect(page.locator("#trial-result")).to_contain_text("Detected 1 time")
    click_button(page, "None")
    page.locator("#activation-form").get_by_label("gate").check()
    click_button(page, "Enable")
    expect(page.locator("#toast")).to_contain_text(f"{name} is enabled on 1 stream")
    trigger_hit(site, "gate", samples, name)
    assert not is_detected(site, INJECTION_NAME, samples, name)
    page.get_by_role("link", name="Labels").click()
    label_row = page.locator("#label-list li", has_text=name)
    label_row.click()
    page.once("dialog", lambda dialog: dialog.accept())
    click_button(page, "Delete keyword")
    expect(label_row).to_have_count(0)


def test_keyword_is_added_from_microphone(site, open_page, tmp_path):
    page = open_keyword_form(site, open_page, "recorded")
    click_button(page, "Record a take")
    click_button(page, "● Stop recording")
    click_button(page, "Remove")
    click_button(page, "Record a take")
    expect(page.locator("#takes li")).to_contain_text("Recording 2")  # stopped by the time limit
    check_keyword_lifecycle(site, page, "recorded", tmp_path / "trial.wav", generate_new_word())


def test_keyword_is_added_from_uploads(site, open_page, tmp_path):
    name = "<b>bold</b>"
    page = open_keyword_form(site, open_page, name)
    invalid_path = tmp_path / "notes.wav"
    invalid_path.write_text("no audio")
    page.locator("#upload-takes").set_input_files(invalid_path)
    click_button(page, "Create the keyword")
    expect(page.locator("#draft-result")).to_contain_text("notes.wav")
    click_button(page, "Remove")
    take_paths = [
        write_wav(tmp_path / f"{pitch_hz}.wav", generate_new_word(pitch_hz))
        for pitch_hz in (105, 120, 140)
    ]
    page.locator("#upload-takes").set_input_files(take_paths)
    check_keyword_lifecycle(site, page, name, tmp_path / "trial.wav", generate_new_word())


def test_keyword_is_added_from_text(site, open_page, tmp_path):
    require_programs("espeak-ng")
    page = open_keyword_form(site, open_page, "typed")
    page.get_by_label("Or type the word").fill(TYPED_PHRASE)
    samples = mix_scene(4, (1, synthesize_speech(TYPED_PHRASE, voice="en-us+m1")))
    check_keyword_lifecycle(site, page, "typed", tmp_path / "trial.wav", samples)


def test_page_reports_disconnect_and_loads_missed_hits(site, open_page):
    page = open_page(site.url)
    banner = page.locator("#connection-banner")
    wait_until_connected(page)
    site.process.terminate()
    expect(banner).to_contain_text("No connection to the monitor")
    expect(page).to_have_title(re.compile("No connection"))
    page.context.set_offline(True)
    site.process.wait()
    missed_hit = trigger_hit(site.start(), "gate", KEYWORD_AUDIO, demo.WORD)
    expect(locate_row(page, missed_hit)).to_have_count(0)
    page.context.set_offline(False)
    expect(locate_row(page, missed_hit)).to_be_visible()
    expect(banner).to_be_hidden()


def test_page_reports_suspended_monitor(site, open_page):
    page = open_page(site.url)
    banner = page.locator("#connection-banner")
    wait_until_connected(page)
    site.process.send_signal(signal.SIGSTOP)
    try:
        expect(banner).to_contain_text("No connection to the monitor")
    finally:
        site.process.send_signal(signal.SIGCONT)
    expect(banner).to_be_hidden()


@pytest.fixture
def idle_console(tmp_path, open_page):
    """Yield a monitor that processes no audio, and a page that is connected to it."""
    with run_console(tmp_path) as (monitor, client):
        page = open_page(str(client.base_url).rstrip("/"))
        expect(page.get_by_text("No hits yet")).to_be_visible()
        yield monitor, page


def broadcast_hits(monitor, hits):
    """Write a short clip for each hit, and pass the hits to the monitor's callbacks."""
    for hit in hits:
        write_atomically(get_clip_path(monitor.data_directory, hit.id), to_wav(KEYWORD_AUDIO[:160]))
    for hit in hits:
        for callback in monitor.on_message:
            callback(hit)


def test_many_hits_leak_no_nodes_and_older_page_is_reachable(idle_console):
    monitor, page = idle_console
    devtools = page.context.new_cdp_session(page)

    def count_nodes():
        devtools.send("HeapProfiler.collectGarbage")
        return devtools.send("Memory.getDOMCounters")["nodes"]

    batches = []
    node_counts = []
    for _ in range(5):
        hits = store_hits(monitor, "dog", 50)
        broadcast_hits(monitor, hits)
        expect(locate_row(page, hits[-1])).to_be_visible()
        batches.append(hits)
        node_counts.append(count_nodes())
    wait_until(lambda: count_nodes() < node_counts[0] + 200)
    click_button(page, "Older hits")
    expect(locate_row(page, batches[-2][0])).to_be_attached()
    expect(locate_row(page, batches[-1][0])).to_have_count(0)


def test_unstored_hit_is_shown_and_survives_reload(idle_console):
    monitor, page = idle_console
    hit = replace(store_hits(monitor, "dog")[0], id=generate_id(), seq=2, stored=False)
    broadcast_hits(monitor, [hit])
    for _ in range(2):
        expect(locate_row(page, hit)).to_contain_text("not stored")
        locate_row(page, hit).click()
        expect(page.locator("#detail [data-verdict=confirmed]")).to_be_disabled()
        page.reload()


def test_keyword_and_event_with_one_name_are_edited_separately(idle_console, synthetic_keyword):
    monitor, page = idle_console
    keywords = KeywordFolder(monitor.config.settings.keywords)
    keywords.save(dataclasses.replace(synthetic_keyword, name="siren"))
    assert monitor.reload() is None
    page.get_by_role("link", name="Labels").click()
    keyword_row = page.locator("#label-list [data-key='keyword:siren']")
    keyword_row.click()
    page.get_by_role("slider").fill("0.8")
    click_button(page, "Apply")
    expect(keyword_row).to_contain_text("0.80")
    expect(page.locator("#label-list [data-key='event:siren']")).to_contain_text("0.50")


def test_sign_in_over_tls_and_password_change(tmp_path, open_page):
    tls = create_certificates(tmp_path)
    password_path = tmp_path / "password"
    password_path.write_text("night shift 1")
    web_table = (
        f'[web]\npassword.file = "password"\ncertificate = "{tls.chain}"\nkey = "{tls.key}"\n'
    )
    with Site(tmp_path, tmp_path / "keywords", extra=web_table) as site:
        (tmp_path / "keywords").mkdir()
        site.start()
        wait_until(lambda: is_listening(site.port), 90)
        page = open_page(f"https://{site.address}", ignore_https_errors=True)

        def sign_in(password):
            page.get_by_label("Password").fill(password)
            click_button(page, "Sign in")

        sign_in("day shift 1")
        expect(page.locator("#toast")).to_contain_text("password is wrong")
        assert "gate" not in page.content()
        sign_in("night shift 1")
        expect(page.get_by_text("No hits yet")).to_be_visible()
        (cookie,) = page.context.cookies()
        assert (cookie["secure"], cookie["httpOnly"], cookie["sameSite"]) == (True, True, "Strict")
        password_path.write_text("night shift 2")
        expect(page.locator("#connection-banner")).to_contain_text("signed out")
        sign_in("night shift 2")
        click_button(page, "Sign out")
        expect(page.get_by_label("Password")).to_be_visible()
        assert page.context.cookies() == []
