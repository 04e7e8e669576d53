import unicodedata
from pathlib import Path

import pytest

from streamspot.labels.dataset import load_dataset
from streamspot.util.errors import ExampleError

CLEAN_TABLE = "path,label,start,end\na.wav,dog,1.5,62\na.wav,siren,1.5,62\nsub/é.wav,,,\n"
EXPECTED = {("a.wav", (1.5, 62)): {"dog", "siren"}, ("é.wav", None): set()}


@pytest.fixture
def load_table(tmp_path):
    """Return a function that loads CSV text as {(file name, span_s): labels}."""
    (tmp_path / "sub").mkdir()
    for name in ("a.wav", "sub/é.wav"):
        (tmp_path / name).touch()

    def load(text, encoding="utf-8"):
        path = tmp_path / "labels.csv"
        path.write_bytes(text.encode(encoding))
        dataset = load_dataset(path)
        return {(clip.path.name, clip.span_s): labels for clip, labels in dataset.items()}

    return load


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_TABLE,
        "\ufeff" + CLEAN_TABLE.replace("\n", "\r\n"),
        "Night shift,,,\n\n" + CLEAN_TABLE.replace("\n", "\n,,,\n"),
        "File name;Start (s);End (s);Labels\na.wav;1,5;1:02;dog, siren\nsub\\é.wav;;;Background\n",
        "label 1\tlabel 2\tfile\tonset\toffset\ndog\tsiren\ta.wav\t0:01.5\t62 s\n\t\tsub/é.wav\n",
        'path, tags, from, to, notes\na.wav, "dog; siren", 1.5, 62, "a, b"\nsub/é.wav\n',
        'path , label , start , end\na.wav , "dog, siren" , 1.5 , 62\nsub/é.wav\n',
        unicodedata.normalize("NFD", CLEAN_TABLE),
        CLEAN_TABLE + CLEAN_TABLE.replace("dog", "ｄｏｇ"),
        "path,label\na.wav@1.5-1:02,dog|siren\nsub/é.wav\n",
    ],
)
def test_table_variants_load_the_same_dataset(load_table, text):
    assert load_table(text) == EXPECTED


def test_spellings_of_a_label_merge_into_the_most_frequent(load_table):
    spellings = ["Car horn", "car_horn", "car_horn"]
    rows = "".join(f"a.wav@{start_s}-9,{label}\n" for start_s, label in enumerate(spellings))
    assert set(load_table("path,label\n" + rows).values()) == {frozenset({"car_horn"})}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.wav,dog\n", "needs a header row"),
        ("path,label\n", "no labeled clips"),
        ("path,label\nb.wav,dog\n", "line 2: there is no file"),
        ("path,label\na.wav,dog,siren\n", "line 2: the row has more cells"),
        ('path,label\na.wav,"dog\na.wav,siren\n', "line 2: is a quote left open"),
        ('path,label,start,end\na.wav,dog,"1,200",1300\n', "write 1.200 or 1200"),
        ("path,label,Start (ms),End (ms)\na.wav,dog,100,900\n", "'start' and 'end', in seconds"),
        ("path,label,start,duration\na.wav,dog,1,2\n", "'start' and 'end', in seconds"),
        ("path,label\na.wav,dog\0\n", "line 2: the name .* contains a control character"),
        ("path,label,start,end\na.wav,dog,3,2\n", "not after the start"),
        ("path,label,start,end\na.wav,dog,noon,2\n", "'noon' is not a time"),
        ("path,file,label\na.wav,a.wav,dog\n", "more than one column"),
    ],
)
def test_an_invalid_table_is_rejected_with_the_cause(load_table, text, message):
    with pytest.raises(ExampleError, match=message):
        load_table(text)


def test_a_table_that_is_not_utf8_is_rejected(load_table):
    with pytest.raises(ExampleError, match="UTF-8"):
        load_table(CLEAN_TABLE, "cp1252")


def test_a_directory_is_loaded_recursively_without_hidden_and_non_audio_files(tmp_path):
    names = ["a/1.wav", "a/more/2.MP3", "a/.DS_Store", "a/Thumbs.db", "b/x", "README.txt", ".git/y"]
    for name in names:
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.touch()
    dataset = load_dataset(tmp_path)
    actual = {clip.path.relative_to(tmp_path): labels for clip, labels in dataset.items()}
    assert actual == {Path("a/1.wav"): {"a"}, Path("a/more/2.MP3"): {"a"}, Path("b/x"): {"b"}}
