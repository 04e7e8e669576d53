import json
import shutil

import pytest
from archives import scan_paths
from support import create_hit, exclude_loud_noise, require_programs

from streamspot import demo
from streamspot.archive.export import HtmlReport
from streamspot.formatting.text import HitFormatter, OutputFormat


def test_text_formats_escape_the_label_and_round_the_times():
    hit = create_hit(label="<a>\t-->", score=0.5, start=3599.9996, end=3601.5, peak=3600)
    audacity_line = HitFormatter(OutputFormat.audacity).format_hit(hit)
    assert audacity_line == "3600.000\t3601.500\t<a>\\x09--> 0.50\n"
    vtt_cue = HitFormatter(OutputFormat.vtt).format_hit(hit)
    assert vtt_cue == "01:00:00.000 --> 01:00:01.500\n&lt;a&gt;\\x09--&gt; (0.50)\n\n"
    assert json.loads(HitFormatter(OutputFormat.jsonl).format_hit(hit))["label"] == hit.label


def test_report_works_in_a_browser_without_its_recording(tmp_path, scene_path, settings):
    playwright = pytest.importorskip("playwright.sync_api")
    require_programs("chromium")
    path = scene_path.rename(tmp_path / "gate 2027-01-04 22.15.00Z.wav")
    report = HtmlReport()
    for recording, hits in scan_paths([tmp_path / "missing.wav", path], settings):
        report.add_recording(recording, exclude_loud_noise(hits))
    report_path = tmp_path / "report.html"
    report.write(report_path)
    path.unlink()

    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(report_path.as_uri())
        assert "missing.wav: no such file" in page.inner_text("ul")
        page.click(f"svg[aria-label*={demo.SOUND}] rect")
        assert demo.SOUND in page.inner_text("article:target")
        assert page.evaluate("document.querySelector(':target img').naturalWidth") > 100
        play = "audio => { audio.muted = true; return audio.play().then(() => audio.duration) }"
        assert page.eval_on_selector(":target audio", play) == pytest.approx(8, abs=0.7)
