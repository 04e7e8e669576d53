import re

import msgspec
import pytest
from support import PAPER, ROOT

from streamspot import load_settings
from streamspot.monitor.config import ModelCache, resolve_monitor_config
from streamspot.settings import read_secret
from streamspot.settings.loading import get_setting_choices
from streamspot.util.errors import SettingsError

MINIMAL_CONFIG = """keywords = "keywords"
data = "data"
publish = "tcp://127.0.0.1:5556"
console = "127.0.0.1:8080"

[streams.gate]
source = "rtsp://user:secret@camera.example/stream"

[streams.tape]
source = "tape.wav"
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_relative_paths_resolve_against_the_directory_of_the_file(tmp_path, encoding, newline):
    path = tmp_path / "site.toml"
    path.write_text(MINIMAL_CONFIG, encoding, newline=newline)
    settings = load_settings(path)
    assert settings.keywords == tmp_path / "keywords"
    assert settings.streams["tape"].source == str(tmp_path / "tape.wav")
    assert settings.streams["gate"].source.startswith("rtsp://user:secret@")
    assert "secret" not in repr(settings)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"treshold = 0.4", "unknown setting 'treshold'; did you mean 'threshold'"),
        (b"[training]\nGamma = 0.1", "'Gamma' in [training]; did you mean 'gamma'"),
        (b"[training]\nthreshold = 0.1", "'threshold' in [training]; it belongs in another table"),
        (b"[streams.a]\nsorce = 'x'", "did you mean 'source'"),
        (b"[streams.a]\nlabels = 'dog'", "streams.a.labels: write it as a list"),
        (b"[streams.a]\npassword = 1234", "streams.a.password: write it in quotes"),
        (b"[streams.a]\nhours = ['9-5pm']", "'9-5pm' is not a valid range of hours"),
        (b"[mqtt]\nurl = 'broker'", "mqtt.url: it must start with mqtt:// or mqtts://"),
        (b"mqtt.url = 'mqtt://a:123#x@b.example'", "mqtt: the URL's host is ambiguous"),
        (b"webhooks.a.url = 'https://a:b@9#x@b.example'", "webhooks.a: the URL's host is ambig"),
        (b"webhooks.a.url = 'http://'", "webhooks.a: the URL is not of the form"),
        (b"timezone = 'Paris'", "'Paris' is unknown: use a name such as 'Europe/Paris'"),
        (b"threshold = '0.5'", "threshold: write a number, without quotes"),
        (b"threshold = 50", "threshold: Expected `float` <= 1.0"),
        (b"threshold = nan", "threshold"),
        (b"model = ''", "model: Expected a path"),
        (b"keywords = 3", "keywords: Expected a path"),
        (b"[training]\nstopwords = 'tf'", "stopwords: it must be one of df, entropy, idf"),
        (b"[search.frames]\nfeatures = ['x']", "features[0]: it must be one of centroid"),
        (b"[streams.a]\nhours = []", "hours is empty"),
        (b"[streams.a]\nhours = ['9am-5']", "'9am-5' is not a valid range of hours"),
        (b'streams.a.source = "a\\u0000b"', "'source' contains a null character"),
        (b'data = "C:\\Users\\me"', "in 'single quotes'"),
        (b'data = "D:\\spot"', "backslashes in 'single quotes'"),
        (b"workers = " + b"1" * 9000, "9000 digits"),
        (b"[search.frames]\nbands = 10", "coefficients (39) must be less than bands (10)"),
        (b"threshold = 0,4", "(at line 1, column 14)"),
        ("threshold = 0.4".encode("utf-16"), "save it as UTF-8"),
        (b"a = " + b"[" * 100_000, "not valid TOML"),
        (b"#" * 2_000_000, "over the limit of 1 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_load_settings_rejects_invalid_files_with_the_cause(tmp_path, content, message):
    path = tmp_path / "invalid.toml"
    path.write_bytes(content)
    with pytest.raises(SettingsError, match=re.escape(message)):
        load_settings(path)


def test_enumerated_values_are_case_insensitive(tmp_path):
    path = tmp_path / "site.toml"
    path.write_text('date_order = "DMY"\nstreams.Gate = {encoding = "F32LE", user = "DMY"}')
    settings = load_settings(path)
    assert settings.date_order == "dmy"
    assert settings.streams["Gate"].encoding == "f32le"
    assert settings.streams["Gate"].user == "DMY"


def test_a_partial_search_frames_table_uses_the_documented_defaults_of_its_keys(tmp_path):
    path = tmp_path / "site.toml"
    path.write_text("[search]")
    frames = load_settings(path).search.frames
    assert (frames.bands, frames.coefficients, frames.c0, frames.lifter) == (26, 12, "energy", 22)
    path.write_text("[search.frames]\ntaper = 'rectangular'")
    frames = load_settings(path).search.frames
    assert (frames.bands, frames.coefficients, frames.c0, frames.lifter) == (40, 39, "keep", 0)


def test_the_paper_configuration_has_the_published_parameters():
    settings = load_settings(PAPER)
    training = settings.training
    assert len(training.frames.orders) == 12
    assert (training.frames.window_ms, training.frames.hop_ms) == (20, 10)
    assert training.frames.taper == "hamming"
    assert (training.codebooks, training.words, training.gamma) == (1, 1000, 0.1)
    search = settings.search
    assert (search.frames.coefficients, search.frames.c0) == (12, "energy")
    assert (search.window_share, search.shift_share, search.candidates) == (0.01, 0.5, 4)
    assert (search.svm_c, search.class_limit, search.error_limit) == (1, 0.12, 0.18)


def test_every_setting_is_documented():
    manual = (ROOT / "docs" / "configuration.md").read_text(encoding="utf-8")
    for name in get_setting_choices():
        assert re.search(rf"[`\[.]{name}[`\]. ]", manual), name


@pytest.mark.parametrize("name", ["microphone", "cameras", "radio"])
def test_the_example_configurations_resolve(name):
    settings = load_settings(ROOT / "configs" / f"{name}.toml")
    resolve_monitor_config(
        msgspec.structs.replace(settings, keywords=None, data=None), ModelCache()
    )


def test_a_password_is_read_from_the_environment_or_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("CAMERA", "from env")
    (tmp_path / "pw").write_bytes(b" from file \r\n")
    path = tmp_path / "site.toml"
    path.write_text('streams.a.password.env = "CAMERA"\nstreams.b.password = {file = "pw"}')
    passwords = [read_secret(stream.password) for stream in load_settings(path).streams.values()]
    assert passwords == ["from env", " from file"]
