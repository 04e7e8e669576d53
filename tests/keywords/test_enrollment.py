import itertools

import numpy as np
import pytest
from support import assert_refused, mix_scene, require_programs, run_command, write_wav

from streamspot import KeywordFolder, add_takes, demo, drop_take, enroll
from streamspot.audio.synthesis import generate_speech
from streamspot.keywords.enrollment import find_warnings
from streamspot.keywords.takes import to_take
from streamspot.keywords.voices import VARIANTS, synthesize_takes
from streamspot.util.errors import AudioError, ExampleError


def test_typed_text_is_not_parsed_as_option():
    require_programs("espeak-ng")
    assert enroll("x", text="--help me", verifier=False).length_s > 0.3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": " "}, "1 to 100 characters"),
        ({"text": "hal\udc80lo"}, "not UTF-8"),
        ({"text": "hallo", "language": "x" * 10**6}, "not a language code"),
        ({"text": "hallo", "language": "../x"}, "not a language code"),
        ({"text": "hallo", "language": "qq"}, "cannot speak 'qq'"),
    ],
)
def test_enroll_rejects_invalid_text_or_language(options, message):
    require_programs("espeak-ng")
    with pytest.raises(ExampleError, match=message):
        enroll("x", verifier=False, **options)


def test_every_typed_take_has_distinct_voice():
    require_programs("espeak-ng")
    takes = synthesize_takes("marina", "en")
    assert len({take.samples.tobytes() for take in takes}) == len(VARIANTS)


def test_to_take_trims_silence_and_accepts_segment(tmp_path):
    word = generate_speech("mariina")
    scene = mix_scene(9, (2, word), (6, generate_speech("ulo") / 9))
    path = write_wav(tmp_path / "me@home.wav", scene)
    assert len(to_take(path).word) == pytest.approx(len(word), abs=800)
    assert len(to_take(f"{path}@5.5-7").word) == pytest.approx(0.33 * 16_000, abs=800)
    for span, message in (("@20-21", "past the end"), ("@3-2", "must end after it starts")):
        with pytest.raises(AudioError, match=message):
            to_take(f"{path}{span}")


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (np.zeros(16_000), "silent"),
        (np.full(16_000, 0.3), "is silent"),
        (mix_scene(2), "only noise"),
        (np.zeros(0), "too short"),
        (mix_scene(2, (1, np.ones(100))), "(too short|only noise)"),
        (mix_scene(9, (1, generate_speech("mariina" * 8))), "give the segment"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_enroll_rejects_unusable_take_and_names_it(samples, message):
    with pytest.raises(ExampleError, match=f"take 2.*{message}"):
        enroll("x", [demo.generate_takes()[0], samples], verifier=False)


def test_enroll_rejects_too_many_takes_before_reading_any():
    with pytest.raises(ExampleError, match="200 takes at most"):
        enroll("x", itertools.repeat("missing.wav"), verifier=False)


def test_warnings_name_outlier_take_and_short_word(corpus, jarvis):
    assert list(find_warnings(jarvis)) == []
    outlier_path = corpus.list_paths("wake", "alexa")[0]
    (warning,) = find_warnings(add_takes(jarvis, [outlier_path]))
    assert f"{outlier_path} is unlike" in warning
    short_word = mix_scene(1, (0.3, generate_speech("no")))
    (warning,) = find_warnings(enroll("no", short_word, verifier=False))
    assert "lasts only" in warning


def test_edits_that_would_leave_invalid_keyword_are_rejected(synthetic_keyword):
    with pytest.raises(ExampleError, match="both right and wrong"):
        add_takes(synthetic_keyword, demo.generate_takes()[:1], wrong=True)
    with pytest.raises(ExampleError, match="no take 4"):
        drop_take(synthetic_keyword, 4)
    with pytest.raises(ExampleError, match="at least one example"):
        drop_take(enroll("x", demo.generate_takes()[0], verifier=False))


def test_add_takes_fails_if_no_take_is_new(synthetic_keyword):
    with pytest.raises(ExampleError, match=r"nothing was added.*duplicate of take 2"):
        add_takes(synthetic_keyword, demo.generate_takes()[1])
    with pytest.raises(ExampleError, match="nothing was added"):
        add_takes(synthetic_keyword, [])
    near_miss = mix_scene(3, (1, generate_speech("mariino")))
    corrected = add_takes(synthetic_keyword, near_miss, wrong=True)
    with pytest.raises(ExampleError, match=r"nothing was added.*duplicate of take 4"):
        add_takes(corrected, near_miss, wrong=True)


def test_duplicate_beside_new_take_is_skipped_with_warning(synthetic_keyword, caplog):
    new_take = mix_scene(3, (1, generate_speech("mariina", pitch_hz=128)))
    extended = add_takes(synthetic_keyword, [new_take, demo.generate_takes()[0]])
    assert len(extended.takes) == 4
    assert "duplicate of take 1, and was skipped" in caplog.text
    assert drop_take(extended).takes == synthetic_keyword.takes


def test_commands_fail_if_no_take_is_new_and_leave_keyword_unchanged(tmp_path):
    paths = [
        write_wav(tmp_path / f"{index}.wav", take)
        for index, take in enumerate(demo.generate_takes())
    ]
    store = KeywordFolder(tmp_path / "keywords")
    store.save(enroll("marina", paths, verifier=False))
    (keyword_path,) = store.list_files()
    content = keyword_path.read_bytes()

    result = run_command("keywords", "add", "marina", paths[0], "--keywords", store.path)
    assert_refused(result, "nothing was added", f"{paths[0]} is a duplicate of take 1")
    result = run_command("enroll", "marina", *paths, "--keywords", store.path)
    assert result.returncode == 1
    assert "nothing was added" in result.stderr
    assert keyword_path.read_bytes() == content
