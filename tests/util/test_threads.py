import time

import pytest

from streamspot.util.threads import map_in_threads


def test_results_keep_the_input_order_and_report_progress():
    def square_slowly(number):
        time.sleep(0.02 if number == 0 else 0)
        return number**2

    reports = []
    with map_in_threads(
        square_slowly, range(500), progress=lambda *r: reports.append(r)
    ) as results:
        assert list(results) == [number**2 for number in range(500)]
    assert reports == [(count, 500) for count in range(1, 501)]


@pytest.mark.parametrize("failing_side", ["function", "consumer"])
def test_an_error_cancels_the_calls_that_have_not_started(failing_side, monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 1)
    started = []

    def process(number):
        started.append(number)
        if number == 0 and failing_side == "function":
            raise KeyError(number)
        time.sleep(0.1)

    with pytest.raises(KeyError), map_in_threads(process, range(30)) as results:
        raise KeyError(next(results))
    assert len(started) < 30
