import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, assert_same_hits, detect, get_labels

from streamspot import Keyword, KeywordFolder, Spotter, demo, enroll
from streamspot.util.errors import ExampleError, StorageError


def detect_in_demo_scene(keyword):
    return [
        hit for hit in detect(Spotter([keyword]), demo.generate_scene()) if hit.kind == "keyword"
    ]


def test_every_valid_name_gets_distinct_file_inside_directory(tmp_path, synthetic_keyword):
    names = ["النجدة", "助けて" * 30, "../up", "a/b", "a b", "Help", "help", "CON", "-x", "🔥"]
    store = KeywordFolder(tmp_path / "keywords")
    for name in names:
        store.save(dataclasses.replace(synthetic_keyword, name=name))
    assert sorted(keyword.name for keyword in store) == sorted(names)
    assert list(tmp_path.iterdir()) == [store.path]
    store.remove("help")
    assert "help" not in store
    assert "Help" in store
    with pytest.raises(StorageError, match="no keyword named 'help'"):
        store.load("help")


@pytest.mark.parametrize("name", ["", "a\nb", "x" * 101], ids=["empty", "newline", "long"])
def test_invalid_name_is_rejected(name):
    with pytest.raises(ExampleError, match="name"):
        enroll(name, demo.generate_takes(), verifier=False)


def test_loaded_keyword_gives_same_hits(tmp_path, synthetic_keyword):
    synthetic_keyword.save(tmp_path / "keyword")
    actual = detect_in_demo_scene(Keyword.load(tmp_path / "keyword"))
    assert_same_hits(actual, detect_in_demo_scene(synthetic_keyword), score_tolerance=0)


def test_keyword_from_another_encoder_is_refitted_only_once(monkeypatch):
    for _ in range(2):
        keyword = Keyword.load(ROOT / "tests" / "stored" / "format-1.keyword.safetensors")
        assert get_labels(detect_in_demo_scene(keyword)) == ["marina"]
        monkeypatch.setattr(Keyword, "fit", None)


def test_simultaneous_updates_of_one_keyword_are_all_kept(tmp_path, synthetic_keyword):
    KeywordFolder(tmp_path).save(synthetic_keyword)

    def append_take(keyword):
        time.sleep(0.1)  # without a lock, all threads would load the keyword meanwhile
        return dataclasses.replace(keyword, takes=(*keyword.takes, keyword.takes[0]))

    with ThreadPoolExecutor(3) as executor:
        for _ in range(3):
            executor.submit(KeywordFolder(tmp_path).update, demo.WORD, append_take)
    assert len(KeywordFolder(tmp_path).load(demo.WORD).takes) == len(synthetic_keyword.takes) + 3
