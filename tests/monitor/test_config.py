"""A monitor's configuration, its overrides file, and `doctor`."""

import re
import shutil

import pytest
from support import ROOT, find_free_port

from streamspot import KeywordFolder, load_settings
from streamspot.monitor.config import ModelCache, resolve_monitor_config
from streamspot.monitor.diagnostics import run_diagnostics
from streamspot.monitor.overrides import get_overrides_path, load_overrides
from streamspot.monitor.protocol import Assignment
from streamspot.stream_config import LabelOverride
from streamspot.util.errors import SettingsError, StorageError
from streamspot.util.processes import pack, unpack


@pytest.fixture
def parse_settings(tmp_path, synthetic_keyword):
    KeywordFolder(tmp_path).save(synthetic_keyword)

    def parse(text):
        path = tmp_path / "site.toml"
        path.write_text(f'keywords = "."\ndata = "data"\npublish = "tcp://127.0.0.1:*"\n{text}')
        return load_settings(path)

    return parse


def test_each_stream_has_its_labels_and_thresholds_also_in_a_worker(parse_settings):
    settings = parse_settings("""threshold = 0.6
        [streams.a]
        labels = ["Glass break", "dog"]
        thresholds.dog = 0.9
        [streams.b]
        labels = []
        threshold = 0.3""")
    streams = resolve_monitor_config(settings, ModelCache()).streams
    assert streams["a"].thresholds == {
        ("keyword", "marina"): 0.6,
        ("event", "dog"): 0.9,
        ("event", "glass_break"): 0.6,
    }
    assert streams["b"].thresholds == {("keyword", "marina"): 0.3}
    assert unpack(pack(Assignment(settings, streams)), Assignment).streams == streams


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "nothing to monitor"),
        ("streams.a.keywords = ['marine']", "streams.a: there is no keyword 'marine', only marina"),
        ("streams.a.source = '-'", "cannot read standard input"),
        ("streams.a.source = 'zmq://127.0.0.1:1'", "needs a sample rate"),
        ("streams.a = {}\nzeromq.streams = ['b']", "zeromq: there is no stream 'b'"),
    ],
)
def test_a_configuration_that_cannot_work_is_rejected(parse_settings, text, message):
    with pytest.raises(SettingsError, match=message):
        resolve_monitor_config(parse_settings(text), ModelCache())


def test_version_1_overrides_are_read(tmp_path):
    shutil.copy(ROOT / "tests" / "stored" / "choices-1.json", get_overrides_path(tmp_path))
    expected = {"dog": LabelOverride(on=False), "siren": LabelOverride(threshold=0.8)}
    assert load_overrides(tmp_path) == {"gate": expected}


def test_overrides_of_a_newer_version_are_rejected(tmp_path):
    path = get_overrides_path(tmp_path)
    path.write_text('{"version": 3, "streams": {}}')
    with pytest.raises(StorageError, match=re.escape(str(path))):
        load_overrides(tmp_path)


def test_diagnostics_report_each_failing_component(parse_settings):
    closed_port = find_free_port()
    settings = parse_settings(f"""streams.a.source = "-"
        streams.b.source = "none.wav"
        mqtt.url = "mqtt://127.0.0.1:{closed_port}"
        webhooks.c.url = "http://127.0.0.1:{closed_port}/s3cret" """)
    results = list(run_diagnostics(settings))
    assert [result.component for result in results if result.ok] == ["data", "ZeroMQ"]
    descriptions = {result.component: result.description for result in results}
    assert descriptions["MQTT"] == descriptions["webhook c"] == "Connection refused"
