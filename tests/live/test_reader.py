"""Reconnection with backoff, and the dropping of stale audio."""

import threading
import time

import servers
from support import ScriptedSource, mix_scene, wait_until

from streamspot import Spotter, open_source
from streamspot.live import reader
from streamspot.live.rules import Rules
from streamspot.live.stream import LiveStream
from streamspot.settings.schema import SecretReference, StreamSettings
from streamspot.util.errors import AudioError, AuthenticationError


def test_the_backoff_grows_to_a_limit_and_resets_after_a_good_connection(monkeypatch):
    delays_s = []
    source = ScriptedSource(AudioError("refused"))

    class RecordingEvent(threading.Event):
        """Records each timeout instead of waiting. The ninth wait closes the reader."""

        def wait(self, timeout=None):
            if timeout is None:
                return super().wait()
            delays_s.append(timeout)
            if len(delays_s) == 8:
                source._steps = (mix_scene(2),)
            return len(delays_s) == 9

    monkeypatch.setattr(reader, "BACKOFF_RESET_S", 2)
    monkeypatch.setattr(threading, "Event", RecordingEvent)
    reader.SourceReader(source, reconnect=True)
    wait_until(lambda: len(delays_s) == 9)
    assert delays_s == [0.5, 1, 2, 4, 8, 16, 30, 30, 0.5]


def test_delayed_audio_is_a_warning_and_stale_audio_is_dropped_and_counted(monkeypatch):
    source = ScriptedSource(mix_scene(5), 60.0)
    stream = LiveStream(source, Spotter(), Rules(source.settings, None), reconnect=False)
    time.sleep(1.5)
    list(stream.poll())
    assert stream.get_status().warnings == ("behind",)
    monkeypatch.setattr(reader, "MAX_QUEUE_DELAY_S", 1)
    list(stream.poll())
    status = stream.get_status()
    assert (status.audio_s, status.lost_s) == (1, 4)


def test_a_refused_password_is_retried_after_minutes(monkeypatch):
    attempt_times_s = []
    clock_s = [0.0]

    class RefusingSource(ScriptedSource):
        def blocks(self):
            attempt_times_s.append(clock_s[0])
            return super().blocks()

    class SimulatedEvent(threading.Event):
        """Advances the clock instead of waiting. The sixth attempt closes the reader."""

        def wait(self, timeout=None):
            if timeout is None:
                return super().wait()
            clock_s[0] += timeout
            return len(attempt_times_s) == 6

    monkeypatch.setattr(threading, "Event", SimulatedEvent)
    reader.SourceReader(RefusingSource(AuthenticationError("refused")), reconnect=True)
    wait_until(lambda: len(attempt_times_s) == 6)
    assert [time_s / 60 for time_s in attempt_times_s] == [0, 5, 15, 35, 65, 95]


def test_a_changed_password_file_is_tried_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_PASSWORD_POLL_INTERVAL_S", 0.01)
    path = tmp_path / "password"
    path.write_text("wrong")
    headers = []

    def refuse(request):
        headers.append(request.headers["Authorization"])
        request.reply(401, WWW_Authenticate="Basic realm=a")

    with servers.run_web_server(refuse) as url:
        settings = StreamSettings(url, user="a", password=SecretReference(file=path))
        source_reader = reader.SourceReader(open_source(settings), reconnect=True)
        wait_until(lambda: source_reader.has_pending)
        assert "retrying in 5 to 30 minutes" in str(next(source_reader.read_pending()).error)
        time.sleep(0.7)  # longer than the backoff after other errors
        path.write_text("new")
        wait_until(lambda: source_reader.has_pending)
        source_reader.close()
    assert headers == [None, "Basic YTp3cm9uZw==", None, "Basic YTpuZXc="]
