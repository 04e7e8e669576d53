"""The one schema of every configuration file. docs/configuration.md describes each setting."""

from streamspot.settings.detectors import (
    DEFAULT_THRESHOLD,
    LOWEST_THRESHOLD,
    STANDARD_FRAMES,
    Feature,
    FrameSettings,
    Measure,
    SearchSettings,
    TrainingSettings,
)
from streamspot.settings.loading import load_settings, override
from streamspot.settings.outputs import (
    DEFAULT_ENDPOINT,
    ClipSettings,
    Filtered,
    JournalSettings,
    MqttSettings,
    WebhookSettings,
    WebSettings,
    ZeromqSettings,
)
from streamspot.settings.secrets import Secret, reveal
from streamspot.settings.streams import CONNECTION, MICROPHONE, StreamSettings, is_file, is_url
from streamspot.settings.whole import ClusterSettings, DateOrder, Settings

__all__ = [
    "CONNECTION",
    "DEFAULT_ENDPOINT",
    "DEFAULT_THRESHOLD",
    "LOWEST_THRESHOLD",
    "MICROPHONE",
    "STANDARD_FRAMES",
    "ClipSettings",
    "ClusterSettings",
    "DateOrder",
    "Feature",
    "Filtered",
    "FrameSettings",
    "JournalSettings",
    "Measure",
    "MqttSettings",
    "SearchSettings",
    "Secret",
    "Settings",
    "StreamSettings",
    "TrainingSettings",
    "WebSettings",
    "WebhookSettings",
    "ZeromqSettings",
    "is_file",
    "is_url",
    "load_settings",
    "override",
    "reveal",
]
