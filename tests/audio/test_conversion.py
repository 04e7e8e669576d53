import numpy as np
import pytest
from hypothesis import given
from support import split_blocks, split_fractions, write_wav

from streamspot import read_audio
from streamspot.audio.conversion import Converter
from streamspot.audio.units import compute_level_dbfs
from streamspot.settings import StreamSettings
from streamspot.util.errors import AudioError


@pytest.mark.parametrize(
    "gains",
    [(1, 1), (1, 0), (0, 1), (1, -1), (-1, 1), (0, 0, 0, 1, 0, 0), (0, 1, -1), (1, -1, 1, -1)],
)
def test_mixing_preserves_the_level_for_any_channel_polarity(tmp_path, generate_sine, gains):
    path = write_wav(tmp_path / "a.wav", np.outer(generate_sine(rate_hz=48_000), gains), 48_000)
    expected_dbfs = compute_level_dbfs(generate_sine() * np.float32(np.abs(gains).mean()))
    assert compute_level_dbfs(read_audio(path)) == pytest.approx(expected_dbfs, abs=0.1)


@given(fractions=split_fractions)
def test_conversion_is_independent_of_block_boundaries(generate_sine, fractions):
    stereo = np.outer(generate_sine(0.3, 44_100), [1, -0.7]).astype(np.float32)

    def convert_blocks(input_blocks):
        converter = Converter(
            "test",
            rate_hz=44_100,
            channels=2,
            channel=None,
            get_gain_db=lambda: 0,
            on_invalid=pytest.fail,
        )
        output_blocks = [*map(converter.push, input_blocks), converter.flush()]
        return np.concatenate([block.samples for block in output_blocks])

    expected = convert_blocks([stereo])
    assert len(expected) == 4800
    np.testing.assert_allclose(convert_blocks(split_blocks(stereo, fractions)), expected, atol=1e-6)


def test_channel_and_gain_settings_are_applied(tmp_path, generate_sine):
    path = str(write_wav(tmp_path / "a.wav", np.outer(generate_sine(), [0, 1])))
    assert not read_audio(StreamSettings(path, channel=1)).any()
    attenuated = read_audio(StreamSettings(path, channel=2, gain_db=-20))
    np.testing.assert_allclose(attenuated, generate_sine() / 10, atol=1e-5)
    with pytest.raises(AudioError, match="no channel 3: it has 2"):
        read_audio(StreamSettings(path, channel=3))
