import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import (
    assert_refused,
    exclude_loud_noise,
    mix_scene,
    parse_json_lines,
    run_command,
    write_wav,
)

from streamspot import KeywordFolder, demo
from streamspot.audio import synthesis
from streamspot.keywords.verifier import WHISPER_TINY, download_checkpoint


@pytest.fixture
def take_paths(tmp_path):
    return [
        write_wav(tmp_path / f"{index}.wav", take)
        for index, take in enumerate(demo.generate_takes())
    ]


@pytest.fixture
def new_user_env(tmp_path):
    """Return the environment of an offline user who has no keywords and no verifier."""
    return os.environ | {
        "XDG_DATA_HOME": str(tmp_path / "data"),
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path / "hub"),
    }


def test_scan_detects_a_keyword_enrolled_in_the_default_directory(
    scene_path, take_paths, new_user_env, detect_labels
):
    assert detect_labels("scan", scene_path, env=new_user_env) == [demo.SOUND]
    result = run_command("enroll", "ماء", *take_paths[:2], "--no-verifier", env=new_user_env)
    assert result.returncode == 0
    assert "examples: 3" in run_command("enroll", "ماء", *take_paths[1:], env=new_user_env).stderr

    hits = parse_json_lines(run_command("scan", scene_path, "--format", "jsonl", env=new_user_env))
    word, siren = exclude_loud_noise(hits)
    assert (word["label"], word["time"], word["stream"]) == ("ماء", None, str(scene_path))
    assert (siren["kind"], siren["ongoing"]) == ("event", False)
    assert [hit["seq"] for hit in hits] == list(range(1, len(hits) + 1))
    table = run_command("scan", scene_path, env=new_user_env).stdout
    assert re.search(r"0:00:0[34]\.\d\d +0\.\d\d s +keyword ماء", table)


def test_keywords_commands_correct_extend_and_remove_a_keyword(
    tmp_path, keyword_directory, detect_labels
):
    options = ("--keywords", keyword_directory.copy(tmp_path / "keywords"))
    similar_word = mix_scene(3, (1, synthesis.generate_speech("mariino")))
    path = write_wav(tmp_path / "similar.wav", similar_word)
    hits = parse_json_lines(run_command("scan", path, "--format", "jsonl", *options))
    (hit,) = exclude_loud_noise(hits)

    run_command("keywords", "wrong", demo.WORD, f"{path}@{hit['start']}-{hit['end']}", *options)
    assert detect_labels("scan", path, *options) == []
    takes_table = run_command("keywords", *options, "show", demo.WORD).stdout
    assert re.search(r"4 +wrong .*similar.wav@", takes_table)
    assert "marked wrong: 0" in run_command("keywords", "undo", demo.WORD, *options).stderr
    assert "examples: 4" in run_command("keywords", "add", demo.WORD, path, *options).stderr

    run_command("keywords", "remove", demo.WORD, *options)
    lines = run_command("keywords", *options).stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["jarvis"]


@pytest.mark.usefixtures("verifier")
def test_missing_verifier_weights_are_an_error_until_installed(
    tmp_path, scene_path, take_paths, new_user_env, detect_labels
):
    options = ("--keywords", tmp_path / "keywords")
    result = run_command("enroll", demo.WORD, *take_paths, *options, env=new_user_env)
    assert result.returncode == 1
    assert "--no-verifier" in result.stderr.splitlines()[-1]

    assert run_command("enroll", demo.WORD, *take_paths, *options).returncode == 0
    result = run_command("scan", scene_path, *options, env=new_user_env)
    assert_refused(result, "run `streamspot verifier`")
    assert_refused(run_command("verifier", tmp_path, env=new_user_env), "model.safetensors")

    assert (
        run_command("verifier", download_checkpoint(*WHISPER_TINY), env=new_user_env).returncode
        == 0
    )
    assert detect_labels("scan", scene_path, *options, env=new_user_env) == [demo.WORD, demo.SOUND]


def test_simultaneous_enrollments_keep_the_takes_of_both(tmp_path, take_paths):
    def enroll_take(path):
        return run_command("enroll", "word", path, "--no-verifier", "--keywords", tmp_path / "new")

    with ThreadPoolExecutor(2) as executor:
        results = list(executor.map(enroll_take, take_paths[:2]))
    assert [result.returncode for result in results] == [0, 0], results
    assert len(KeywordFolder(tmp_path / "new").load("word").takes) == 2


def test_list_names_a_corrupt_file_and_shows_the_other_keywords(tmp_path, synthetic_keyword):
    KeywordFolder(tmp_path).save(synthetic_keyword)
    (tmp_path / "a.keyword.safetensors").write_bytes(b"truncated")
    result = run_command("keywords", "--keywords", tmp_path)
    assert result.returncode == 1
    assert result.stdout.startswith(demo.WORD)
    assert "a.keyword.safetensors is corrupt" in result.stderr
