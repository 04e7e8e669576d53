"""Resolving a stream's labels and thresholds, also where a keyword is named like an event."""

import pytest
from support import detect

from streamspot import Spotter, demo, enroll
from streamspot.settings import StreamSettings, ZeromqSettings
from streamspot.stream_config import (
    LabelKey,
    LabelOverride,
    resolve_output_filter,
    resolve_stream_config,
)
from streamspot.util.errors import SettingsError

KEYWORD_SIREN = LabelKey("keyword", "siren")
EVENT_SIREN = LabelKey("event", "siren")
CAR_HORN = LabelKey("event", "car_horn")
LABELS = (KEYWORD_SIREN, EVENT_SIREN, CAR_HORN)


def resolve_thresholds(overrides=frozendict(), **settings):
    config = resolve_stream_config("gate", StreamSettings(**settings), LABELS, overrides=overrides)
    return config.thresholds


def test_keywords_and_labels_each_select_their_own_kind():
    assert resolve_thresholds() == dict.fromkeys(LABELS, 0.5)
    assert list(resolve_thresholds(labels=())) == [KEYWORD_SIREN]
    assert list(resolve_thresholds(keywords=(), labels=("Siren",))) == [EVENT_SIREN]


@pytest.mark.parametrize(
    ("thresholds", "keyword_threshold", "event_threshold"),
    [
        ({"Siren": 0.8}, 0.8, 0.8),
        ({"keyword:siren": 0.8}, 0.8, 0.6),
        ({"Event: Siren": 0.8}, 0.6, 0.8),
        ({"event:siren": 0.9, "siren": 0.7}, 0.7, 0.9),
    ],
)
def test_a_qualified_threshold_applies_to_one_kind(thresholds, keyword_threshold, event_threshold):
    assert resolve_thresholds(threshold=0.6, thresholds=thresholds) == {
        KEYWORD_SIREN: keyword_threshold,
        EVENT_SIREN: event_threshold,
        CAR_HORN: 0.6,
    }


def test_overrides_take_precedence_over_the_settings():
    overrides = {
        "keyword:siren": LabelOverride(on=False),
        "event:siren": LabelOverride(threshold=0.9),
        "car_horn": LabelOverride(on=True),
        "deleted keyword": LabelOverride(on=True),
    }
    thresholds = resolve_thresholds(
        overrides, labels=("siren",), thresholds={"siren": 0.7, "Car horn": 0.3}
    )
    assert thresholds == {EVENT_SIREN: 0.9, CAR_HORN: 0.3}


def test_a_keyword_whose_name_looks_qualified_keeps_its_threshold():
    label = LabelKey("keyword", "event:start")
    settings = StreamSettings(thresholds={"event:start": 0.8})
    assert resolve_stream_config("", settings, [label]).thresholds == {label: 0.8}


@pytest.mark.parametrize("key", ["sirene", "keyword:car_horn", "sound:siren"])
def test_an_unknown_threshold_key_is_rejected(key):
    with pytest.raises(SettingsError, match=key.removeprefix("keyword:")):
        resolve_thresholds(thresholds={key: 0.5})


def test_an_output_filter_gets_canonical_names():
    settings = ZeromqSettings(streams=("Gate",), labels=("Car horn", "SIREN"))
    resolved = resolve_output_filter("zeromq", settings, ["gate", "yard"], LABELS)
    assert (resolved.streams, resolved.labels) == (("gate",), ("siren", "car_horn"))


def test_a_spotter_separates_a_keyword_from_the_event_of_the_same_name():
    models = Spotter([enroll("siren", demo.generate_takes(), verifier=False)]).models

    def detect_kinds(**settings):
        config = models.resolve_stream_config("", StreamSettings(**settings))
        hits = detect(Spotter.from_config(models, config), demo.generate_scene())
        return [hit.kind for hit in hits]

    assert detect_kinds() == ["keyword", "event"]
    assert detect_kinds(labels=()) == ["keyword"]
    assert detect_kinds(thresholds={"keyword:siren": 1}) == ["event"]
