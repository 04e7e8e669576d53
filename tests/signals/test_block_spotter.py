"""Detection on several channels and tracks, across gaps, and at pauses."""

import numpy as np
import pytest
from support import assert_same_hits, detect_all, exclude_loud_noise, mix_scene

from streamspot import Spotter, demo
from streamspot.audio.blocks import Block, create_gap
from streamspot.audio.synthesis import normalize_peak
from streamspot.signals.spotter import BlockSpotter

SCENE = demo.generate_scene()  # "marina" at 4 s, and a siren from about 7 s to 10 s


def create_stereo(left, right):
    channels = np.stack((left, right)).astype(np.float32)
    return Block(channels.mean(axis=0), channels=channels)


def push_blocks(spotter, *blocks, block_samples=16_000):
    """Return all messages that meet their threshold."""
    block_spotter = BlockSpotter(spotter.for_stream(""))
    short_blocks = (short_block for block in blocks for short_block in block.split(block_samples))
    hits = [hit for block in short_blocks for hit in block_spotter.push(block)]
    return list(filter(spotter.meets_threshold, hits + block_spotter.flush()))


@pytest.fixture(scope="module")
def spotter(synthetic_keyword):
    return Spotter([synthetic_keyword], loud_noise=False)


@pytest.fixture(scope="module")
def talker(corpus):
    """Return 12 s of continuous, loud speech."""
    speech = np.concatenate([corpus.read_audio(path) for path in corpus.list_paths("speech")[:4]])
    return normalize_peak(np.resize(speech, len(SCENE)))


def test_plain_stereo_gives_the_hits_of_mono(spotter):
    hits = push_blocks(spotter, create_stereo(SCENE, SCENE))
    finished_hits = [hit for hit in hits if not hit.ongoing]
    assert_same_hits(finished_hits, detect_all(spotter.for_stream(""), SCENE))
    assert {(hit.track, hit.channel) for hit in hits} == {(None, None)}


@pytest.mark.parametrize("block_samples", [800, 200_000])
def test_a_word_under_the_other_talker_is_reported_once_with_its_channel(
    jarvis, real_scene, talker, block_samples
):
    spotter = Spotter([jarvis], loud_noise=False)
    word = np.append(mix_scene(4), real_scene[:64_000])
    pause = mix_scene(24)  # after which the mix is used again
    call = create_stereo(
        np.concatenate((talker[: len(word)], pause, word)),
        np.concatenate((word, pause, talker[: len(word)])),
    )
    hits = push_blocks(spotter, call, block_samples=block_samples)
    assert [(hit.label, hit.channel) for hit in hits] == [("jarvis", 2), ("jarvis", 1)]
    (expected,) = detect_all(spotter, word)
    expected_starts_s = [expected.start, expected.start + 32]
    assert [hit.start for hit in hits] == pytest.approx(expected_starts_s, abs=0.05)


def test_a_call_in_which_one_side_talks_at_a_time_has_channels(spotter):
    hits = push_blocks(spotter, create_stereo(np.zeros_like(SCENE), SCENE))
    assert [(hit.label, hit.channel) for hit in hits] == [("marina", 2), *[("siren", 2)] * 2]


@pytest.mark.parametrize("block_samples", [800, 200_000])
def test_a_sound_on_two_tracks_is_reported_once_on_the_louder(spotter, block_samples):
    echo = np.roll(SCENE, 800) / 10
    block = Block((SCENE + echo) / 2, tracks={1: Block(echo), 2: Block(SCENE)})
    word, onset, end = push_blocks(spotter, block, block_samples=block_samples)
    assert [(hit.label, hit.track) for hit in (word, onset)] == [("marina", 2), ("siren", 2)]
    assert (onset.ongoing, end.ongoing, end.id, end.track) == (True, False, onset.id, 2)


def test_an_event_keeps_its_id_when_the_channels_start_to_differ(spotter, talker):
    late_talker = np.where(np.arange(len(SCENE)) > 8.5 * 16_000, talker, 0)
    hits = push_blocks(spotter, create_stereo(SCENE, late_talker))
    assert [(hit.label, hit.ongoing) for hit in hits] == [
        ("marina", False),
        ("siren", True),
        ("siren", False),
    ]
    assert hits[1].id == hits[2].id


@pytest.mark.parametrize(("audio_s", "gap_s"), [(0, 0.3), (0.02, 0.5), (0, 2.5), (1, 3), (5, 40)])
def test_the_end_of_a_gap_is_not_a_loud_noise(synthetic_keyword, audio_s, gap_s):
    noise = np.random.default_rng(0).normal(0, 0.1, 10 * 16_000).astype(np.float32)
    spotter = Spotter([synthetic_keyword])
    before = Block(noise[: round(audio_s * 16_000)])
    gap = create_gap(round(gap_s * 16_000))
    assert push_blocks(spotter, before, gap, Block(noise)) == []
    word = exclude_loud_noise(push_blocks(spotter, before, gap, Block(SCENE)))[0]
    assert word.start == pytest.approx(audio_s + gap_s + 4, abs=0.1)


@pytest.mark.parametrize("pause_s", [4.3, 4.9, 5.2, 8])
def test_a_preview_neither_loses_nor_repeats_a_sound(spotter, pause_s):
    block_spotter = BlockSpotter(spotter.for_stream(""))
    before, after = np.split(SCENE, [round(pause_s * 16_000)])
    hits = block_spotter.push(Block(before)) + block_spotter.preview()
    assert "marina" in [hit.label for hit in hits] or pause_s < 4.9
    hits += block_spotter.push(Block(after)) + block_spotter.flush()
    assert [(hit.label, hit.ongoing) for hit in hits if spotter.meets_threshold(hit)] == [
        ("marina", False),
        ("siren", True),
        ("siren", False),
    ]
