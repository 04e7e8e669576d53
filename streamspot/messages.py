"""The messages that streamspot sends, and their wire format. docs/messages.md lists the fields."""

import uuid
from datetime import UTC, datetime
from typing import Literal
from urllib.parse import quote

import msgspec

from streamspot.util.errors import MessageError
from streamspot.util.times import VALID_YEARS

VERSION = 1

type HitKind = Literal["keyword", "event"]
type StreamState = Literal["starting", "up", "down", "ended"]
type StreamWarning = Literal["silence", "clipping", "audio_lost", "behind"]
type Message = Hit | Status


def generate_id() -> str:
    return uuid.uuid4().hex


class Hit(msgspec.Struct, frozen=True, kw_only=True):
    """A detected keyword or sound event. `start`, `end` and `peak` are seconds into the audio."""

    version: int = VERSION
    id: str = msgspec.field(default_factory=generate_id)
    seq: int = 0  # assigned from 1 by the component that prints or publishes the hit
    stream: str = ""
    kind: HitKind
    label: str
    score: float
    start: float
    end: float
    peak: float
    time: datetime | None = None
    track: int | None = None  # from 1, if the source has several audio tracks
    channel: int | None = None  # from 1, if the channels differ and the sound is on one of them
    ongoing: bool = False
    evidence: dict[str, float] = {}
    stored: bool | None = None  # whether a monitor wrote the hit to its journal
    replay: bool = False
    late: bool = False  # whether this copy was sent after a delay

    def __post_init__(self) -> None:
        # msgspec cannot encode NumPy scalars, and rounding keeps the JSON short.
        for name, digits in (("score", 4), ("start", 3), ("end", 3), ("peak", 3)):
            msgspec.structs.force_setattr(self, name, round(float(getattr(self, name)), digits))
        evidence = {name: round(float(value), 4) for name, value in self.evidence.items()}
        msgspec.structs.force_setattr(self, "evidence", evidence)

    @property
    def topic(self) -> bytes:
        return _encode_topic("hit", self.kind, self.label, self.stream)


def shift_hit(hit: Hit, offset_s: float) -> Hit:
    """Return `hit` with `offset_s` added to its start, end and peak."""
    return msgspec.structs.replace(
        hit, start=hit.start + offset_s, end=hit.end + offset_s, peak=hit.peak + offset_s
    )


class Status(msgspec.Struct, frozen=True, kw_only=True):
    """A stream's heartbeat, with its state and health."""

    version: int = VERSION
    kind: Literal["status"] = "status"
    seq: int = 0  # the sequence number of the preceding hit
    stream: str
    state: StreamState
    time: datetime
    audio_s: float
    level_dbfs: float
    warnings: tuple[StreamWarning, ...] = ()
    lost_s: float = 0.0
    error: str | None = None
    active: bool = True  # whether the stream is within its active hours
    reconnections: int = 0
    problems: tuple[str, ...] = ()  # errors of the whole monitor, not of this stream
    catch_up_port: int | None = None
    replay: bool = False
    late: bool = False

    @property
    def condition(self) -> tuple[object, ...]:
        """The fields whose change is reported to users."""
        return self.state, self.warnings, self.error

    @property
    def topic(self) -> bytes:
        return _encode_topic("status", self.stream)


class _MessageHeader(msgspec.Struct):
    """The fields that every version and kind of message has."""

    version: int
    kind: str


def encode_message(message: Message) -> bytes:
    """Encode `message` as one line of UTF-8 JSON."""
    return msgspec.json.encode(to_wire_fields(message))


def to_wire_fields(message: Message) -> dict[str, object]:
    """Return the fields to send. Those that few messages need are omitted at their defaults."""
    fields = msgspec.structs.asdict(message)
    if message.time:
        fields["time"] = format_utc_time(message.time)
    for name in ("track", "channel", "stored"):
        if fields.get(name) is None:
            fields.pop(name, None)
    for name in ("replay", "late"):
        if not fields[name]:
            del fields[name]
    return fields


def format_utc_time(time: datetime) -> str:
    """Format `time` as in `2027-01-04T22:15:00.000Z`."""
    return time.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def decode_message(data: bytes) -> Message | None:
    """Decode and validate a message; return None if its `kind` is unknown to this version."""
    try:
        header = msgspec.json.decode(data, type=_MessageHeader)
        if header.version != VERSION:
            raise MessageError(
                f"a message has version {header.version}, but only version {VERSION} is supported"
            )
        if header.kind not in ("keyword", "event", "status"):
            return None
        message_type: type[Message] = Status if header.kind == "status" else Hit
        message: Message = msgspec.json.decode(data, type=message_type)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise MessageError(f"a message is not in streamspot's format: {error}") from None
    time = message.time
    if time and not (time.tzinfo and time.year in VALID_YEARS):
        raise MessageError(f"a message's time, {time}, has no time zone or is out of range")
    return message


def _encode_topic(*parts: str) -> bytes:
    """Percent-encode each part and end it with `/`, since ZeroMQ matches topics by prefix."""
    return "".join(f"{quote(part, safe='')}/" for part in parts).encode()
