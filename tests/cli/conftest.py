import pytest
from support import exclude_loud_noise, parse_json_lines, run_command


@pytest.fixture
def detect_labels():
    """Return a function that runs a command and returns its hits' labels, except `loud_noise`."""

    def detect_labels(*arguments, **options):
        hits = parse_json_lines(run_command(*arguments, "--format", "jsonl", **options))
        return [hit["label"] for hit in exclude_loud_noise(hits)]

    return detect_labels
