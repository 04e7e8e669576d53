import pytest

from streamspot.util.net import ExponentialBackoff, is_loopback


def test_backoff_doubles_up_to_its_maximum_and_resets():
    backoff = ExponentialBackoff(initial_s=0.5, max_s=3)
    assert [backoff.next_delay_s() for _ in range(5)] == [0.5, 1, 2, 3, 3]
    backoff.reset()
    assert backoff.next_delay_s() == 0.5


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "127.8.9.10", "::1", "[::1]"])
def test_is_loopback_accepts_local_hosts(host):
    assert is_loopback(host)


@pytest.mark.parametrize(
    "host", ["", "*", "0.0.0.0", "[::]", "eth0", "192.0.2.1", "127.0.0.1.example", "eth0;127.0.0.1"]
)
def test_is_loopback_rejects_other_hosts(host):
    assert not is_loopback(host)
