"""The tables of a configuration file, as msgspec structs. Field names are the TOML keys."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal
lazy from zoneinfo import ZoneInfo

from msgspec import Meta, Struct, field

from streamspot.settings.hours import parse_hours
from streamspot.storage.files import read_text
from streamspot.util.errors import SettingsError
lazy from streamspot.util.time_patterns import compile_time_pattern
lazy from streamspot.util.urls import parse_url

DEFAULT_ENDPOINT = "tcp://127.0.0.1:5556"
DEFAULT_THRESHOLD = 0.5
MIN_THRESHOLD = 0.05  # detectors do not track candidates with a lower score
MICROPHONE_PREFIX = "mic:"
# The fields of `StreamSettings` whose change requires a new connection.
CONNECTION_FIELDS = (
    "source",
    "user",
    "password",
    "ca_file",
    "channel",
    "track",
    "rate",
    "channels",
    "encoding",
)

type UnitFraction = Annotated[float, Meta(ge=0, le=1)]
type SvmPenalty = Annotated[float, Meta(gt=0, le=1000)]
type Days = Annotated[float, Meta(gt=0, le=36_500)]
type Megabytes = Annotated[float, Meta(ge=1, le=1e9)]
type TableName = Annotated[str, Meta(min_length=1, max_length=200)]
type DateOrder = Literal["dmy", "mdy"]
type Feature = Literal["mfcc", "zcr", "envelope", "centroid", "spread", "flatness"]
type StopwordMeasure = Literal["idf", "df", "entropy", "information"]
type Secret = str | SecretReference


class BaseSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """An immutable table that rejects unknown keys, so that a typo is reported."""


class RedactedSettings(BaseSettings, frozen=True):
    """A table whose `repr` omits the fields, since they may contain a password."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}(...)"


class SecretReference(BaseSettings, frozen=True):
    """Names the environment variable or the file that contains a secret."""

    env: str | None = None
    file: Path | None = None

    def __post_init__(self) -> None:
        if (self.env is None) == (self.file is None):
            raise ValueError("set exactly one of `env` and `file`")


class FrameSettings(BaseSettings, frozen=True):
    """`[training.frames]` and `[search.frames]`: the features computed for each frame."""

    features: Annotated[tuple[Feature, ...], Meta(min_length=1)] = ("mfcc",)
    window_ms: Annotated[float, Meta(ge=5, le=100)] = 25.0
    hop_ms: Annotated[float, Meta(ge=2, le=100)] = 10.0
    taper: Literal["hamming", "rectangular"] = "hamming"
    bands: Annotated[int, Meta(ge=2, le=64)] = 40
    coefficients: Annotated[int, Meta(ge=1)] = 39  # excluding c0
    c0: Literal["keep", "energy", "drop"] = "keep"
    lifter: Annotated[int, Meta(ge=0, le=100)] = 0

    def __post_init__(self) -> None:
        if self.coefficients >= self.bands:
            raise ValueError(
                f"coefficients ({self.coefficients}) must be less than bands ({self.bands})"
            )
        if self.hop_ms > self.window_ms:
            raise ValueError(
                f"hop_ms ({self.hop_ms:g}) must not exceed window_ms ({self.window_ms:g})"
            )

    @property
    def orders(self) -> range:
        """The indices of the cepstral coefficients in a frame."""
        return range(1 if self.c0 == "drop" else 0, self.coefficients + 1)


# The DCT of 40 bands to 40 coefficients is invertible, so all default detectors share these frames.
STANDARD_FRAMES = FrameSettings()


class TrainingSettings(BaseSettings, frozen=True):
    """`[training]`: how `train` builds an event model. The model file stores these settings."""

    frames: FrameSettings | None = None  # None: use the bundled sound encoder
    codebooks: Annotated[int, Meta(ge=1, le=32)] = 16
    words: Annotated[int, Meta(ge=2, le=4096)] = 128
    stopwords: StopwordMeasure = "idf"
    gamma: Annotated[float, Meta(ge=0, le=0.9)] = 0.15
    term_weight: Literal["root", "frequency"] = "root"
    rank: Annotated[int, Meta(ge=1, le=1000)] = 96
    documents: Literal["windows", "clips"] = "windows"
    window_s: Annotated[float, Meta(ge=0.2, le=10)] = 0.96
    svm_c: SvmPenalty = 0.3


class SearchSettings(BaseSettings, frozen=True):
    """`[search]`: how keywords are detected. The online method uses only `svm_c`."""

    method: Literal["online", "segments"] = "online"
    svm_c: SvmPenalty = 1.0
    # A `[search.frames]` table replaces this whole value: omitted keys get FrameSettings' defaults.
    frames: FrameSettings = FrameSettings(bands=26, coefficients=12, c0="energy", lifter=22)
    window_share: Annotated[float, Meta(gt=0, le=0.2)] = 0.01
    shift_share: Annotated[float, Meta(ge=0.05, le=1)] = 0.5
    utterance_s: Annotated[float, Meta(ge=1, le=60)] = 10.0
    candidates: Annotated[int, Meta(ge=1, le=100)] = 4
    class_limit: Annotated[float, Meta(gt=0, le=1)] = 0.12
    error_limit: Annotated[float, Meta(gt=0, le=1)] = 0.18


class StreamSettings(RedactedSettings, frozen=True):
    """`[streams.NAME]`: one audio source, and what to detect in it."""

    source: Annotated[str, Meta(min_length=1)] = MICROPHONE_PREFIX
    channel: Annotated[int, Meta(ge=1)] | None = None
    gain_db: Annotated[float, Meta(ge=-60, le=60)] = 0.0
    # `rate`, `channels` and `encoding` describe raw PCM.
    rate: Annotated[int, Meta(ge=1000, le=768_000)] | None = None
    channels: Annotated[int, Meta(ge=1, le=64)] = 1
    encoding: Literal["s16le", "s32le", "f32le"] = "s16le"
    user: str | None = None
    password: Secret | None = None
    ca_file: Path | None = None
    keywords: tuple[str, ...] | None = None  # None: all
    labels: tuple[str, ...] | None = None  # None: all
    threshold: UnitFraction | None = None
    thresholds: dict[str, UnitFraction] = field(default_factory=dict)
    cool_down_s: Annotated[float, Meta(ge=0, le=86_400)] = 0.0
    hours: tuple[Annotated[str, Meta(max_length=200)], ...] | None = None
    track: Annotated[int, Meta(ge=1)] | None = None  # among the audio tracks; None: all

    def __post_init__(self) -> None:
        if self.hours == ():
            raise ValueError("hours is empty, so no hit would be reported: remove the setting")
        for text in self.hours or ():
            parse_hours(text)


class FilteredOutputSettings(RedactedSettings, frozen=True, kw_only=True):
    """The filters that every output has."""

    streams: tuple[str, ...] | None = None  # None: all
    labels: tuple[str, ...] | None = None  # None: all


class RetriedOutputSettings(FilteredOutputSettings, frozen=True, kw_only=True):
    """The settings of every output whose deliveries are acknowledged."""

    retry_s: Annotated[float, Meta(ge=0, le=30 * 86_400)] = 86_400.0


class ZeromqSettings(FilteredOutputSettings, frozen=True):
    """`[zeromq]`: CURVE keys and the catch-up port."""

    key: Path | None = None  # this program's key pair
    clients: tuple[Path, ...] = ()
    server: Path | None = None  # the public key that a subscriber expects; None: that of `key`
    catch_up_port: Annotated[int, Meta(ge=0, le=65_535)] = 0  # 0: any free port


class MqttSettings(RetriedOutputSettings, frozen=True):
    """`[mqtt]`: the broker connection, and Home Assistant discovery."""

    url: Annotated[str, Meta(pattern=r"^mqtts?://")]
    user: str | None = None
    password: Secret | None = None
    ca_file: Path | None = None
    topic: Annotated[str, Meta(pattern=r"^[\w.-]+(/[\w.-]+)*$", max_length=200)] = "streamspot"
    discovery: bool = True

    def __post_init__(self) -> None:
        parse_url(self.url)


class WebhookSettings(RetriedOutputSettings, frozen=True):
    """`[webhooks.NAME]`: one URL to which messages are posted."""

    url: Annotated[str, Meta(pattern=r"^https?://")]
    secret: Secret | None = None
    ca_file: Path | None = None
    timeout_s: Annotated[float, Meta(gt=0, le=60)] = 5.0

    def __post_init__(self) -> None:
        parse_url(self.url)


class WebSettings(RedactedSettings, frozen=True):
    """`[web]`: authentication and TLS for access to the console from other machines."""

    password: Secret | None = None
    certificate: Path | None = None
    key: Path | None = None
    proxy: Annotated[str, Meta(pattern=r"^https://[^/@?#\s]+/?$")] | None = None
    hosts: tuple[str, ...] = ()


class JournalSettings(BaseSettings, frozen=True):
    """`[journal]`: retention limits for stored hits."""

    days: Days = 365.0
    megabytes: Megabytes = 1000.0


class ClipSettings(BaseSettings, frozen=True):
    """`[clips]`: whether the audio of each hit is stored, and its retention limits."""

    enabled: bool = True
    days: Days = 30.0
    megabytes: Megabytes = 2000.0


class ClusterSettings(BaseSettings, frozen=True):
    """`[cluster]`: TLS for the connection to a Dask scheduler."""

    ca_file: Path | None = None
    certificate: Path | None = None
    key: Path | None = None


class Settings(BaseSettings, frozen=True):
    """The top level of a configuration file."""

    keywords: Path | None = None
    model: Path | None = None
    threshold: UnitFraction = DEFAULT_THRESHOLD
    loud_noise: bool = True
    labels: tuple[str, ...] | None = None  # of events, for a stream that names none
    publish: str = DEFAULT_ENDPOINT
    data: Path | None = None
    console: str | None = None
    timezone: str | None = None  # None: the system's time zone
    date_order: DateOrder | None = None  # of dates in the file names of recordings
    time_pattern: Annotated[str, Meta(max_length=200)] | None = None  # of those names, for strptime
    workers: Annotated[int, Meta(ge=1, le=256)] | None = None
    training: TrainingSettings = TrainingSettings()
    search: SearchSettings = SearchSettings()
    streams: Annotated[dict[TableName, StreamSettings], Meta(max_length=5000)] = field(
        default_factory=dict
    )
    web: WebSettings = WebSettings()
    zeromq: ZeromqSettings = ZeromqSettings()
    mqtt: MqttSettings | None = None
    webhooks: Annotated[dict[TableName, WebhookSettings], Meta(max_length=50)] = field(
        default_factory=dict
    )
    journal: JournalSettings = JournalSettings()
    clips: ClipSettings = ClipSettings()
    cluster: ClusterSettings = ClusterSettings()

    def __post_init__(self) -> None:
        try:
            _ = self.zone
        except KeyError, ValueError, OSError:
            raise ValueError(
                f"timezone {self.timezone!r} is unknown: use a name such as 'Europe/Paris'"
            ) from None
        if self.time_pattern is not None:
            compile_time_pattern(self.time_pattern)

    @property
    def zone(self) -> ZoneInfo | None:
        """The configured time zone, or None for the system's."""
        return ZoneInfo(self.timezone) if self.timezone else None


def read_secret(secret: Secret) -> str:
    """Return the value of `secret`. It is not cached, so a changed file needs no restart."""
    if isinstance(secret, str):
        return secret
    if secret.file:
        text = read_text(secret.file, max_megabytes=1, error_type=SettingsError)
        return text.lstrip("\r\n").rstrip()
    value = os.environ.get(secret.env or "")
    if value is None:
        raise SettingsError(f"the environment variable {secret.env} is not set")
    return value


def is_url(source: str) -> bool:
    return re.match(r"[A-Za-z][\w+.-]+://", source) is not None


def is_file(source: str) -> bool:
    """Return whether `source` is a path rather than standard input, a microphone or a URL."""
    return not (source == "-" or source.startswith(MICROPHONE_PREFIX) or is_url(source))
