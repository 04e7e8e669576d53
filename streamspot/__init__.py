"""Detect keywords and sound events in live audio. See docs/library.md for usage."""

lazy from streamspot.archive.index import ArchiveIndex
lazy from streamspot.archive.recordings import Archive, Span
lazy from streamspot.archive.scan import scan_archive
lazy from streamspot.archive.scheduler import Effort
lazy from streamspot.archive.search import search_sound, search_word
lazy from streamspot.audio.sources import open_source, read_audio
lazy from streamspot.evaluation.evaluate import evaluate
lazy from streamspot.evaluation.plots import explain, plot_report
lazy from streamspot.events.corrections import Correction, CorrectionFolder
lazy from streamspot.events.model import EventModel
lazy from streamspot.events.retrieval import similar
lazy from streamspot.events.training import train
lazy from streamspot.journal.reader import Filter, Journal
lazy from streamspot.keywords.enrollment import add_takes, drop_take, enroll
lazy from streamspot.keywords.keyword import Keyword
lazy from streamspot.keywords.store import KeywordFolder
lazy from streamspot.live.listener import Listener
lazy from streamspot.messages import Hit, Status
lazy from streamspot.monitor.monitor import Monitor
lazy from streamspot.outputs.publisher import Publisher
lazy from streamspot.outputs.subscriber import Subscriber
lazy from streamspot.settings import Settings, load_settings
lazy from streamspot.spotter import Spotter, scan
lazy from streamspot.util.errors import StreamspotError

__all__ = [
    "Archive",
    "ArchiveIndex",
    "Correction",
    "CorrectionFolder",
    "Effort",
    "EventModel",
    "Filter",
    "Hit",
    "Journal",
    "Keyword",
    "KeywordFolder",
    "Listener",
    "Monitor",
    "Publisher",
    "Settings",
    "Span",
    "Spotter",
    "Status",
    "StreamspotError",
    "Subscriber",
    "add_takes",
    "drop_take",
    "enroll",
    "evaluate",
    "explain",
    "load_settings",
    "open_source",
    "plot_report",
    "read_audio",
    "scan",
    "scan_archive",
    "search_sound",
    "search_word",
    "similar",
    "train",
]
