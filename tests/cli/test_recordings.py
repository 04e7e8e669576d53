import csv
import io
import json
import os
import subprocess
from unittest.mock import Mock

import pytest
from archives import UNUSUAL_FILE_NAMES
from support import (
    assert_refused,
    exclude_loud_noise,
    mix_scene,
    parse_json_lines,
    require_programs,
    run_command,
    run_ffmpeg,
    write_wav,
)
from typer.testing import CliRunner

from streamspot import demo, read_audio
from streamspot.audio.units import RATE_HZ
from streamspot.cli import app
from streamspot.keywords.detector import CandidateScreener

JSONL_OPTIONS = ("--format", "jsonl")


@pytest.mark.parametrize("jobs", [1, 3])
def test_scan_reports_a_missing_file_and_continues(tmp_path, scene_path, jobs):
    missing_path = tmp_path / "missing.wav"
    latin1_path = scene_path.copy(tmp_path / os.fsdecode(b"caf\xe9.wav"))
    paths = (scene_path, missing_path, latin1_path)
    result = run_command("scan", *paths, "--jobs", jobs, *JSONL_OPTIONS)
    assert result.returncode == 1
    assert result.stderr == f"streamspot: {missing_path}: no such file or directory\n"
    hits = exclude_loud_noise(map(json.loads, result.stdout.splitlines()))
    assert [hit["stream"] for hit in hits] == [str(scene_path), f"{tmp_path}/caf\ufffd.wav"]


def test_scan_reports_a_failed_stream_and_continues(scene_path):
    sources = (scene_path, "/dev/null", scene_path.copy(scene_path.with_name("copy.wav")))
    result = run_command("scan", *sources, *JSONL_OPTIONS)
    assert result.returncode == 1
    assert result.stderr.startswith("streamspot: /dev/null")
    hits = exclude_loud_noise(map(json.loads, result.stdout.splitlines()))
    assert [hit["stream"] for hit in hits] == [str(sources[0]), str(sources[2])]


def test_scan_escapes_unusual_file_names_in_every_output(tmp_path):
    directory = tmp_path / "recordings"
    directory.mkdir()
    for name in UNUSUAL_FILE_NAMES:
        write_wav(directory / name, demo.generate_scene()[5 * RATE_HZ :])
    config = tmp_path / "site.toml"
    config.write_text("loud_noise = false")
    options = ("--format", "csv", "--clips", "../clips", "--report", "../report.html")
    result = run_command(
        "scan", *options, "--config", config, "--", *UNUSUAL_FILE_NAMES, cwd=directory
    )
    assert result.returncode == 0, result.stderr

    rows = list(csv.DictReader(io.StringIO(result.stdout)))
    assert [row["label"] for row in rows] == [demo.SOUND] * len(UNUSUAL_FILE_NAMES)
    streams = {row["stream"] for row in rows}
    assert {"'=1+1.wav", "'-dash.wav", "звук.wav", 'it\'s "so".wav'} < streams

    clip_paths = list((tmp_path / "clips").iterdir())
    assert len(clip_paths) == len(UNUSUAL_FILE_NAMES)
    for path in clip_paths:
        assert round(len(read_audio(path)) / RATE_HZ) == 7
        assert not path.name.startswith("-")
        assert not set(path.name) & set(':"<\n')

    page = (tmp_path / "report.html").read_text("utf-8")
    assert page.count("<audio") == len(rows)
    assert "<b>" not in page
    assert "&lt;b&gt;" in page


def test_scan_writes_one_subtitle_file_per_recording(tmp_path, scene_path):
    (tmp_path / "quiet").mkdir()
    write_wav(tmp_path / "quiet" / scene_path.name, mix_scene(2))
    assert_refused(run_command("scan", tmp_path, "--format", "vtt"), "--output")

    output_directory = tmp_path / "subtitles"
    result = run_command("scan", tmp_path, "--format", "vtt", "--output", output_directory)
    assert result.returncode == 0
    assert (output_directory / "quiet_scene.vtt").read_text() == "WEBVTT\n\n"
    srt_path = run_ffmpeg("-i", output_directory / "scene.vtt", tmp_path / "scene.srt")
    assert demo.SOUND in srt_path.read_text()


def test_scan_applies_clock_time_options(tmp_path):
    for name in ("2026-01-04 22.15.00.wav", "2026-01-04 23.15.00.wav", "undated.wav"):
        write_wav(tmp_path / name, demo.generate_scene())
    undated_path = tmp_path / "undated.wav"
    zone_options = ("--timezone", "Europe/Paris")
    result = run_command("scan", tmp_path, "--from", "2026-01-04 23:00", *zone_options)
    assert result.returncode == 1
    assert "undated.wav has no clock time" in result.stderr
    (line,) = [line for line in result.stdout.splitlines() if demo.SOUND in line]
    assert line.endswith(("2026-01-04 23:15:05 CET", "2026-01-04 23:15:06 CET"))

    start_options = ("--start", "2026-07-01 12:00")
    result = run_command("scan", undated_path, *start_options, *zone_options, *JSONL_OPTIONS)
    (hit,) = exclude_loud_noise(parse_json_lines(result))
    assert hit["time"].startswith("2026-07-01T10:00:0")
    assert_refused(run_command("scan", tmp_path, *start_options), "one recording")
    assert_refused(run_command("scan", undated_path, "--timezone", "Mars"), "Europe/Paris")


def test_search_finds_typed_text_and_examples_in_an_index(tmp_path):
    require_programs("espeak-ng")
    speech_path = tmp_path / "speech.wav"
    subprocess.run(["espeak-ng", "-w", speech_path, "well, call an ambulance, he said"], check=True)
    directory = tmp_path / "recordings"
    directory.mkdir()
    for name in UNUSUAL_FILE_NAMES:
        speech_path.copy(directory / name)
    scene_path = write_wav(directory / "scene.wav", demo.generate_scene())
    index_options = ("--index", tmp_path / "index")
    result = run_command("index", directory.name, *index_options, "--jobs", 2, cwd=tmp_path)
    assert result.returncode == 0
    assert result.stderr == "Recordings: 13 indexed, 0 unchanged, 0 removed.\n"

    search = ("search", "--no-verifier", *index_options, *JSONL_OPTIONS)
    export_options = ("--clips", tmp_path / "clips", "--report", tmp_path / "report.html")
    hits = parse_json_lines(run_command(*search, "--text", "call an ambulance", *export_options))
    assert len(hits) == len(UNUSUAL_FILE_NAMES)
    assert len(list(tmp_path.glob("clips/*"))) == len(hits)
    assert (tmp_path / "report.html").read_text("utf-8").count("<audio") == len(hits)

    take_path = write_wav(tmp_path / "take.wav", demo.generate_takes()[1])
    (hit,) = parse_json_lines(run_command(*search, "--example", take_path, "--top", 1))
    assert hit["stream"] == str(scene_path)
    assert_refused(run_command("search", *index_options), "--like")


def test_search_uses_the_configured_svm_c(tmp_path, scene_path, keyword_directory, monkeypatch):
    # A clean utterance has the same score for any C, so observe the value that the SVM receives.
    screener_class = Mock(wraps=CandidateScreener)
    monkeypatch.setattr("streamspot.archive.search.CandidateScreener", screener_class)
    config = tmp_path / "site.toml"
    config.write_text("[search]\nsvm_c = 0.25")
    index_options = ("--index", tmp_path / "index")
    assert run_command("index", scene_path, *index_options).returncode == 0

    options = ("--keywords", keyword_directory, "--config", config, *index_options)
    result = CliRunner().invoke(app, ["search", demo.WORD, *map(str, options)])
    assert result.exit_code == 0
    assert demo.WORD in result.stdout
    assert screener_class.call_args.kwargs["svm_c"] == 0.25
