"""Lists input devices, and captures one of them when run as a child process.

PortAudio enumerates devices once, and can do so again only after closing all its streams. It may
also hang or abort when a device is unplugged. One process per microphone isolates the others.

The process writes one line of JSON to standard output: a `Device`, or an error string. Blocks of
`BLOCK_S` seconds follow, each as one byte that is 1 after an overflow, then interleaved float32.
"""

import contextlib
import dataclasses
import json
import re
import sys
from dataclasses import dataclass
from types import ModuleType

from streamspot.util.errors import AudioError

BLOCK_S = 0.04
_MIN_PLUGIN_CHANNELS = 32  # ALSA plug-ins report at least this many, regardless of the hardware


@dataclass(frozen=True)
class Device:
    """An audio input device, with its PortAudio index and its default sample rate."""

    index: int
    name: str
    channels: int
    rate_hz: int
    default: bool


def list_input_devices() -> list[Device]:
    sounddevice = _import_sounddevice()
    return [
        Device(
            index=info["index"],
            name=info["name"],
            channels=channels if channels < _MIN_PLUGIN_CHANNELS else 2,
            rate_hz=round(info["default_samplerate"]),
            default=info["index"] == sounddevice.default.device[0],
        )
        for info in sounddevice.query_devices()
        if (channels := info["max_input_channels"])
    ]


def select_device(devices: list[Device], name: str) -> Device:
    """Select a device by its full name or a unique substring; the default if `name` is empty."""
    if not devices:
        raise AudioError("no microphone is available")
    if not name:
        return next((device for device in devices if device.default), devices[0])
    matches = [device for device in devices if device.name.casefold() == name.casefold()]
    if not matches:
        substring = _normalize_device_name(name)
        matches = [device for device in devices if substring in _normalize_device_name(device.name)]
    if len({device.name for device in matches}) == 1:
        return matches[0]
    cause = "several microphones match" if matches else "no microphone is named"
    alternatives = ", ".join(repr(device.name) for device in matches or devices)
    raise AudioError(f"{cause} {name!r}; choose from {alternatives}")


def _normalize_device_name(name: str) -> str:
    """Remove letter case and the ALSA card number, which can change when a device is replugged."""
    return re.sub(r"(?<=.\(hw:)\d+", "", name.casefold())


def _import_sounddevice() -> ModuleType:
    try:
        import sounddevice
    except OSError:
        raise AudioError(
            "a microphone needs PortAudio, which is not installed (Debian: libportaudio2)"
        ) from None
    module: ModuleType = sounddevice
    return module


def _capture_to_stdout(device_name: str) -> None:
    sounddevice = _import_sounddevice()
    device = select_device(list_input_devices(), device_name)
    block_samples = round(BLOCK_S * device.rate_hz)
    try:  # at the device's default rate, since many devices reject 16 kHz
        stream = sounddevice.RawInputStream(
            device.rate_hz, block_samples, device.index, device.channels, "float32"
        )
        stream.start()
    except sounddevice.PortAudioError as error:
        raise AudioError(f"{device.name}: {error.args[0]}") from None
    print(json.dumps(dataclasses.asdict(device)), flush=True)
    with contextlib.suppress(sounddevice.PortAudioError):
        while True:
            samples, overflowed = stream.read(block_samples)
            sys.stdout.buffer.write(bytes([overflowed]) + samples[:])
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    try:
        _capture_to_stdout(sys.argv[1])
    except AudioError as error:
        print(json.dumps(str(error)))
