"""Runs the manual's examples, and checks that the manual matches the code."""

import ast
import functools
import inspect
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import typer
from servers import run_web_server
from support import (
    ROOT,
    find_free_port,
    generate_beeps,
    require_programs,
    run_process,
    wait_until,
    write_wav,
)
from typer.testing import CliRunner

import streamspot
from streamspot import Hit, Publisher, Status, demo, load_settings
from streamspot.cli import app
from streamspot.keywords.verifier import WHISPER_TINY, download_checkpoint, get_verifier_path
from streamspot.outputs.webhooks import create_webhook_client, post_message
from streamspot.settings import DEFAULT_ENDPOINT, Settings, WebhookSettings
from tools import command_reference

PAGES = [
    "README.md",
    "CHANGELOG.md",
    "streamspot/models/README.md",
    *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md")),
]
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
ROOT_COMMAND = typer.main.get_command(app)
ALL_COMMANDS = dict(command_reference.walk_commands(ROOT_COMMAND))
# Commands with these arguments run indefinitely, or need a microphone or a cluster. They are only
# parsed here. Other tests run them.
PARSE_ONLY_ARGUMENTS = {"demo", "devices", "listen", "watch", "monitor", "--record", "--scheduler"}
# The library reference deliberately omits these.
INTERNAL_PARAMETERS = {"Monitor": ("workers", "is_replay"), "Publisher": ("history",)}


def read_page(page):
    return (ROOT / page).read_text("utf-8")


def read_prose(page):
    return CODE_BLOCK_PATTERN.sub("", read_page(page))


def read_code_blocks(page, language):
    blocks = CODE_BLOCK_PATTERN.findall(read_page(page))
    return [code for block_language, code in blocks if block_language == language]


def list_pages_with(language):
    return [page for page in PAGES if read_code_blocks(page, language)]


def extract_commands(script):
    """Yield the arguments of each `streamspot` command in a shell script."""
    for line in re.split(r"\n|&&|\|", script.replace("\\\n", "")):
        words = shlex.split(line.partition(" > ")[0], comments=True)
        if words[:1] == ["streamspot"]:
            yield words[1:]


def parse_arguments(arguments):
    command = ROOT_COMMAND
    while arguments and arguments[0] in getattr(command, "commands", ()):
        command = command.commands[arguments[0]]
        arguments = arguments[1:]
    return command.make_context("streamspot", arguments)


def write_example_audio():
    """Write every recording that the examples name into the working directory."""
    takes = demo.generate_takes()
    scene = demo.generate_scene()
    long_names = ("meeting.mp4", "yard.mp4", "gate.mp4", "yard/monday.wav")
    short_names = ("lobby.wav", "clip.wav", "query.wav", "clips/a.wav", "recordings/a.wav")
    files = dict.fromkeys(long_names, np.tile(scene, 8)) | dict.fromkeys(short_names, scene)
    files["radio.mp3"] = np.tile(scene, 8) * 0.8  # an identical take would be refused
    files |= zip(("help1.wav", "help2.wav", "help3.wav"), takes, strict=True)
    files |= zip(("one.wav", "two.m4a", "three.ogg"), takes, strict=True)
    files |= dict.fromkeys(("hum.flac", "ordinary_day.mp4"), scene[:60_000])
    files["radio.mp3"] = 0.8 * files["meeting.mp4"]  # identical audio would give duplicate takes
    for pitch_hz in (900, 1000, 1100):
        files[f"sounds/gate/{pitch_hz}.wav"] = generate_beeps(pitch_hz) / 2
    for name, samples in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write_wav(name, samples)  # FFmpeg detects the format from the content, not the suffix


@pytest.fixture
def example_directory(tmp_path, monkeypatch, verifier):
    """Change to a directory with the examples' files, and use a separate data directory."""
    data_directory = tmp_path / "share" / "streamspot"
    data_directory.mkdir(parents=True)
    shutil.copy(get_verifier_path(), data_directory)
    monkeypatch.setenv("XDG_DATA_HOME", str(data_directory.parent))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    write_example_audio()
    Path("whisper-tiny").symlink_to(download_checkpoint(*WHISPER_TINY))
    Path("words").mkdir()
    Path("labels.csv").write_text(read_code_blocks("docs/events.md", "csv")[0])
    config = re.sub(r"rtsp://[^\"]+", "lobby.wav", read_code_blocks("docs/monitor.md", "toml")[0])
    Path("site.toml").write_text('publish = "tcp://127.0.0.1:*"\n' + config.replace(":8080", ":0"))


@pytest.mark.parametrize("page", list_pages_with("sh"))
def test_shell_examples_succeed(page, example_directory):
    require_programs("bash", "espeak-ng")
    script = "".join(read_code_blocks(page, "sh"))
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    for arguments in extract_commands(script):
        if PARSE_ONLY_ARGUMENTS & set(arguments):
            assert parse_arguments(arguments)
            continue
        if arguments[0] == "hits" and not Path("data/journal.sqlite3").exists():
            streamspot.Monitor("site.toml").close()
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, (arguments, result.output)


@pytest.mark.parametrize(
    ("page", "expected_first_words"),
    [
        ("README.md", ["help", "siren", "siren"]),
        ("docs/library.md", ["help", "siren", "recordings/a.wav"]),
    ],
)
def test_python_examples_print_expected_hits(page, expected_first_words, example_directory, capsys):
    code = "".join(read_code_blocks(page, "python"))
    code = code.replace('Listener("mic:"', 'Listener("help1.wav"')
    exec(code.replace(DEFAULT_ENDPOINT, "tcp://127.0.0.1:*"), {})
    lines = [line for line in capsys.readouterr().out.splitlines() if "loud_noise" not in line]
    first_words = [line.split()[0].removeprefix(f"{Path.cwd()}/") for line in lines]
    assert first_words == expected_first_words


def test_zeromq_example_receives_hit():
    endpoint = f"tcp://127.0.0.1:{find_free_port()}"
    code = read_code_blocks("docs/messages.md", "python")[0].replace(DEFAULT_ENDPOINT, endpoint)
    hit = Hit(kind="event", label="siren", score=1, start=0, end=1, peak=0)
    with (
        Publisher(endpoint) as publisher,
        run_process([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as subscriber,
    ):

        def publish_and_check_exit():
            publisher.publish(hit)
            return subscriber.poll() is not None

        wait_until(publish_and_check_exit)
        assert ast.literal_eval(subscriber.stdout.read())["id"] == hit.id


def test_signature_example_rejects_changed_and_expired_requests(monkeypatch):
    namespace = {}
    exec(read_code_blocks("docs/messages.md", "python")[1], namespace)
    is_signature_valid = namespace["is_signature_valid"]
    signatures = []

    def handle_request(request):
        signatures.append(request.headers["Streamspot-Signature"])
        request.reply()

    with run_web_server(handle_request) as url:
        settings = WebhookSettings(url=url, secret="shared")
        with create_webhook_client(settings) as client:
            post_message(client, settings, b"{}")
    assert is_signature_valid(signatures[0], b"{}", b"shared")
    assert not is_signature_valid(signatures[0], b"[]", b"shared")
    expired_time = time.time() + 600
    monkeypatch.setattr(time, "time", lambda: expired_time)
    assert not is_signature_valid(signatures[0], b"{}", b"shared")


def test_readme_example_has_at_most_ten_lines():
    (example,) = read_code_blocks("README.md", "python")
    assert len(example.splitlines()) <= 10


def test_every_example_is_covered_by_a_test():
    counts = {page: len(read_code_blocks(page, "python")) for page in list_pages_with("python")}
    assert counts == {"README.md": 1, "docs/library.md": 2, "docs/messages.md": 2}
    assert not any("streamspot " in code for page in PAGES for code in read_code_blocks(page, ""))


@pytest.mark.parametrize("page", list_pages_with("toml"))
def test_toml_examples_load(page, tmp_path):
    config_path = tmp_path / "site.toml"
    for code in read_code_blocks(page, "toml"):
        config_path.write_text(code)
        assert load_settings(config_path) != Settings()


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", read_page(page)):
        name, _, anchor = target.partition("#")
        path = (ROOT / page).parent / name if name else ROOT / page
        assert path.exists(), target
        if anchor:
            assert anchor in list_anchors(path), target


def test_mentioned_files_exist():
    manual = "".join(map(read_page, PAGES))
    paths = set(re.findall(r"(?<![\w/])(?:tools|configs|tests|docs)/[\w/.-]*\w(?![\w*])", manual))
    modules = re.findall(r"\btools(?:\.\w+)+", manual)
    source_paths = re.findall(r"`([\w/]+\.py)`", read_page("docs/design.md"))
    assert paths and modules and source_paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
    assert [name for name in modules if not any(ROOT.glob(name.replace(".", "/") + "*"))] == []
    missing_sources = [
        path for path in source_paths if not (path in paths or any(ROOT.glob(f"*/{path}")))
    ]
    assert missing_sources == []


def test_design_page_names_existing_classes_and_methods():
    steps = re.findall(r"\| `([\w/]+\.py)` \| `([\w.]+)`", read_page("docs/design.md"))
    assert steps
    for path, qualified_name in steps:
        source = (ROOT / "streamspot" / path).read_text("utf-8")
        for name in qualified_name.split("."):
            assert re.search(rf"(class|def) {name}\b", source), qualified_name


def test_every_command_has_an_example():
    scripts = [code for page in PAGES for code in read_code_blocks(page, "sh")]
    names = {arguments[0] for script in scripts for arguments in extract_commands(script)}
    assert names == set(ROOT_COMMAND.commands)


def test_mentioned_options_exist():
    parameters = [parameter for command in ALL_COMMANDS.values() for parameter in command.params]
    options = {name for parameter in parameters for name in parameter.opts}
    prose = "".join(read_prose(page) for page in PAGES if page != "docs/figures.md")
    assert set(re.findall(r"`(--[\w-]+)", prose)) - options <= {"--compile-bytecode"}


def test_command_reference_is_up_to_date():
    assert read_page("docs/commands.md") == command_reference.render_page(), (
        "run: tools/dev run python -m tools.command_reference"
    )


def test_every_argument_and_option_has_help_text():
    undocumented = [
        f"{name} {parameter.opts[0]}"
        for name, command in ALL_COMMANDS.items()
        for parameter in command.params
        if not parameter.help or parameter.help.startswith("[")
    ]
    assert undocumented == []


def test_every_message_field_is_documented():
    for field in {*Hit.__struct_fields__, *Status.__struct_fields__}:
        assert f"`{field}`" in read_page("docs/messages.md")


def test_library_reference_has_a_section_for_every_export():
    headings = re.findall(r"^### (.*)", read_prose("docs/library.md"), re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", " ".join(headings))) == set(streamspot.__all__)


def test_library_reference_signatures_match_the_code():
    """Each signature lists every public parameter in order, and its section describes each one."""
    checked_count = 0
    for section in re.split(r"^#+ ", read_page("docs/library.md"), flags=re.MULTILINE):
        prose = CODE_BLOCK_PATTERN.sub("", section)
        for signature in re.findall(r"^```text\n(.*)", section, re.MULTILINE):
            name, _, remainder = signature.strip().partition("(")
            documented = ast.parse(f"def function({remainder}: ...").body[0].args
            function = functools.reduce(getattr, name.split("."), streamspot)
            parameters = dict(inspect.signature(function).parameters)
            for key in ("self", *INTERNAL_PARAMETERS.get(name, ())):
                parameters.pop(key, None)
            keyword_only = [key for key, p in parameters.items() if p.kind is p.KEYWORD_ONLY]
            positional = [key for key in parameters if key not in keyword_only]
            assert [argument.arg for argument in documented.args] == positional, name
            assert [argument.arg for argument in documented.kwonlyargs] == keyword_only, name
            assert [key for key in positional + keyword_only if f"`{key}`" not in prose] == [], name
            checked_count += 1
    assert checked_count >= len(streamspot.__all__)
