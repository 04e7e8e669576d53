"""A monitor and its worker processes with corrupt keyword files."""

import dataclasses
import os
import signal

import httpx2
from sites import Site, has_state, list_descendants
from support import wait_until

from streamspot import Hit, KeywordFolder, Status, demo


def corrupt_silently(path):
    """Change the content but not the size or the modification time, as a failing disk does."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(-100, os.SEEK_END)
        file.write(b"\xff" * 100)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def detect_labels(site):
    """Send the demo scene to `gate`, and return the labels up to its sound event."""
    site.wait_until_up("gate")
    site.received.clear()
    site.send("gate", demo.generate_scene())
    site.wait_for_message(lambda message: isinstance(message, Hit) and message.label == demo.SOUND)
    return [message.label for message in site.received if isinstance(message, Hit)]


def wait_for_problem(site, text):
    site.wait_for_message(lambda item: isinstance(item, Status) and text in " ".join(item.problems))


def get_health_code(site):
    site.wait_until_up("gate")
    return httpx2.get(f"{site.url}/health", trust_env=False, timeout=60).status_code


def test_corrupt_keyword_is_skipped_and_reported_until_it_is_replaced(tmp_path, synthetic_keyword):
    keywords = KeywordFolder(tmp_path / "keywords")
    other_keyword = dataclasses.replace(synthetic_keyword, name="call for help!")
    keywords.save(synthetic_keyword)
    keywords.save(other_keyword)
    other_path, word_path = keywords.list_files()
    other_path.write_bytes(b"")
    extra = f"""
        keywords = ["Call for help!", "{demo.WORD}"]
        thresholds = {{"call for help!" = 0.4, "keyword:call for help!" = 0.6}}
        [zeromq]
        labels = ["call for help!", "{demo.WORD}", "{demo.SOUND}"]
    """
    with Site(tmp_path, keywords.path, extra=extra) as site:
        site.start()
        assert detect_labels(site) == [demo.WORD, demo.SOUND]
        wait_for_problem(site, f"skipped keywords: {other_path} is corrupt")
        assert get_health_code(site) == 503

        corrupt_silently(word_path)
        os.kill(list_descendants(site.process.pid)[0], signal.SIGKILL)
        site.wait_for_message(has_state("gate", "down"))
        assert detect_labels(site) == [demo.SOUND]
        wait_for_problem(site, f"{word_path} is corrupt")

        keywords.save(synthetic_keyword)
        keywords.save(other_keyword)
        wait_until(lambda: get_health_code(site) == 200, 90)
        assert sorted(detect_labels(site)) == sorted([other_keyword.name, demo.WORD, demo.SOUND])
