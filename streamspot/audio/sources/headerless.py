"""The formats in which telephone systems save calls. Only the file's suffix identifies them."""

import re
from pathlib import Path

from streamspot.audio.sources.containers import read_bytes

_TELEPHONE_RATE_HZ = 8000
_DEMUXERS_BY_SUFFIX = frozendict(
    dict.fromkeys((".ulaw", ".ul", ".ulw", ".mulaw", ".mu", ".pcmu", ".g711u"), "mulaw")
    | dict.fromkeys((".alaw", ".al", ".alw", ".pcma", ".g711a"), "alaw")
)
# Asterisk's signed linear PCM, with its rate in kHz.
_SIGNED_LINEAR_SUFFIX = re.compile(r"\.sli?n(8|12|16|24|32|44|48|96|192)?")
_HEADER_SIGNATURES = (b"RIFF", b".snd")


def find_headerless_format(path: Path) -> tuple[str, dict[str, str]] | None:
    """Return FFmpeg's demuxer and its options, or None if FFmpeg can identify the file itself."""
    suffix = path.suffix.lower()
    if match := _SIGNED_LINEAR_SUFFIX.fullmatch(suffix):
        demuxer = "s16le"
        rate_hz = 44_100 if match[1] == "44" else 1000 * int(match[1] or 8)
    elif suffix in _DEMUXERS_BY_SUFFIX:
        demuxer = _DEMUXERS_BY_SUFFIX[suffix]
        rate_hz = _TELEPHONE_RATE_HZ
    else:
        return None
    if read_bytes(path, 0, 4) in _HEADER_SIGNATURES:
        return None
    return demuxer, {"sample_rate": str(rate_hz)}
