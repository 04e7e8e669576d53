"""Recognizes and parses playlists: HLS, and lists of URLs in M3U or PLS format."""

import re
from urllib.parse import urljoin

SIGNATURE_SIZE = 64  # bytes
_SIGNATURE_PATTERN = re.compile(rb"(?i)(\xef\xbb\xbf)?\s*(#EXTM3U|\[playlist]|https?://)")
_BINARY_OR_MARKUP_PATTERN = re.compile(rb"[\x00-\x08\x0e-\x1f\xff]|^\s*[<{]")
_HLS_TAG_PATTERN = re.compile(r"(?m)^#EXT-X-(TARGETDURATION|STREAM-INF|MEDIA-SEQUENCE)")
_HLS_URI_PATTERN = re.compile(r'(?m)^[^#\s][^\r\n]*|(?<=URI=")[^"]+')


def is_playlist(first_bytes: bytes, *, path: str, content_type: str) -> bool:
    """Return whether a response is a playlist. An M3U file needs no header."""
    if _SIGNATURE_PATTERN.match(first_bytes):
        return True
    is_declared = path.lower().endswith((".m3u", ".pls")) or "mpegurl" in content_type
    is_text = content_type != "text/html" and not _BINARY_OR_MARKUP_PATTERN.search(first_bytes)
    return is_declared and is_text


def is_hls(playlist: str) -> bool:
    return _HLS_TAG_PATTERN.search(playlist) is not None


def resolve_hls_uris(playlist: str, base_url: str) -> str:
    """Make every URI absolute, since FFmpeg does not know where a request was redirected."""
    return _HLS_URI_PATTERN.sub(lambda uri: _resolve_uri(uri[0], base_url), playlist)


def parse_entries(playlist: str, base_url: str) -> list[str]:
    """Return the absolute URLs of an M3U or PLS playlist, in order."""
    if re.search(r"(?im)^[ \t]*\[playlist]", playlist):
        entries = re.findall(r"(?im)^[ \t]*File\d+[ \t]*=[ \t]*(\S.*)", playlist)
    else:
        entries = re.findall(r"(?m)^[ \t]*([^#\s].*)", playlist)
    return [_resolve_uri(entry, base_url) for entry in entries]


def _resolve_uri(uri: str, base_url: str) -> str:
    try:
        return urljoin(base_url, uri.strip())
    except ValueError:  # it is rejected when it is requested
        return uri
