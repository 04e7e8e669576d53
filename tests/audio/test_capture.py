import pytest

from streamspot.audio.capture import Device, select_device
from streamspot.util.errors import AudioError

DEVICES = [
    Device(index, name, 1, 48_000, name == "Built-in")
    for index, name in enumerate(["USB Mic", "USB Mic Pro", "Built-in"])
]


@pytest.mark.parametrize(("name", "expected_index"), [("", 2), ("usb mic", 0), ("PRO", 1)])
def test_select_device_by_default_full_name_or_substring(name, expected_index):
    assert select_device(DEVICES, name).index == expected_index


@pytest.mark.parametrize(
    ("name", "message"), [("usb", "several"), ("headset", "no microphone is named")]
)
def test_select_device_rejects_an_ambiguous_or_unknown_name(name, message):
    with pytest.raises(AudioError, match=message):
        select_device(DEVICES, name)
