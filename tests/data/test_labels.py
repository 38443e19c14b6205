import re

import numpy as np
import pytest

from quantkit.errors import DataError

FILES = ["a.npy", "b c.npy", "sub/é.npy"]
NAMES = ["n01440764 tench, Tinca tinca", "cat", "great white shark", "crane", "crane"]
SAMPLES = np.zeros((3, 2))


@pytest.fixture
def folder(tmp_path):
    def make(files):
        for name in files:
            (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            np.save(tmp_path / "data" / name, np.zeros(2))
        return tmp_path / "data"

    return make


@pytest.fixture
def labels_of(dataset, tmp_path):
    def read(source, text=None, classes=5, **options):
        if text is not None:
            options["labels"] = tmp_path / "list.csv"
            options["labels"].write_bytes(text.encode())
        batches = list(dataset(source, (2, 2), classes=classes, **options))
        return None if batches[0].labels is None else np.concatenate([batch.labels for batch in batches]).tolist()

    return read


BY_NAME = [
    "a.npy,2\nb c.npy,0\nsub/é.npy,1",
    "sub/é.npy 1\nother.npy 4\na.npy  2\nb c.npy 0\n",
    "\ufefffile;label\r\n\r\na.npy;2\r\n;\r\nb c.npy;0,0\r\nsub\\é.npy;1\r\n",
    "Validation set, May\n\nimage\tclass\nb c\t0\na\t2.0\né\t1\n",
    '"label","file"\n"2","/old/val/a.npy"\n"0","./b c.npy"\n"1","sub/e\u0301.npy"\n',
    ",file,width,label\n0,b c.npy,4,0\n1,a.npy,3,2\n2,é.npy,3,1\n",
    "# file, label\na.npy, 2, checked\na.npy, 2,\nb c.npy, 0,\né.npy, 1,\n",
    "sep=;\na.npy;2\nb c.npy;0\né.npy;1\n",
]
IN_ORDER = [
    "2\n0\n1",
    "\ufefflabel\r\n2\r\n\r\n0\r\n1\r\n\r\n",
    "Labels of 3 samples\n2\n0\n1\n",
    "2.000000000000000000e+00\n0.000000000000000000e+00\n1.000000000000000000e+00\n",
    "2E+00\n0E+00\n1E+00",
    "2,0,1\n",
    "2 0 1",
    ",label\n0,2\n1,0\n2,1\n",
    "2;\n0;\n1;\n",
]


@pytest.mark.parametrize("text", BY_NAME + IN_ORDER)
def test_lists_as_people_save_them(labels_of, folder, text):
    assert labels_of(folder(FILES), text) == [2, 0, 1]


@pytest.mark.parametrize("text", [*IN_ORDER, "x.JPEG 2\ny.JPEG 0\nz.JPEG 1"])
def test_lists_for_a_stacked_array_or_an_iterator(labels_of, text):
    assert labels_of(SAMPLES, text) == labels_of(iter(SAMPLES), text) == [2, 0, 1]


@pytest.mark.parametrize(
    "text",
    [
        "great white shark\nn01440764\nCat",
        "a.npy great white shark\nb c.npy tench\né.npy cat",
        'file,class\na,great_white_shark\nb c,"tench, Tinca tinca"\né,1',
    ],
)
def test_labels_by_class_name(labels_of, folder, tmp_path, text):
    (tmp_path / "names.txt").write_text("\ufeff" + "\r\n".join(NAMES) + "\r\n\r\n", encoding="utf-8", newline="")
    assert labels_of(folder(FILES), text, class_names=tmp_path / "names.txt") == [2, 0, 1]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a.npy,2\né.npy,1", {}, "no label for b c.npy"),
        ("a.npy,2\nb c.npy,\né.npy,1", {}, "line 2: the label is missing"),
        ("a.npy,2\nb c.npy,0\né.npy,1\na.npy,3", {}, "line 4: a.npy already has another label"),
        ("x.npy,2\ny.npy,0\nz.npy,1", {}, "names files such as 'x.npy'"),
        ("a.npy,2,3\nb c.npy,0,3\né.npy,1,3", {}, "header 'label'"),
        ("id,label\n2,2\n0,0\n1,1", {}, "out of order"),
        ("2\n0", {}, "2 labels for 3 samples"),
        ("2\nn/a\n0\n1", {}, "line 2: 'n/a' is not a class number"),
        ("2\n0.5\n1", {}, "'0.5' is not a class number"),
        ("2\n1.000\n1", {}, "'1.000' is not a class number"),
        ("2\n5\n1", {}, "--first-label 1"),
        ("2\n0\n1", {"first_label": 1}, "classes 1 to 5, not 0"),
        ("cat\ndog\ncat", {}, "--class-names"),
        ("cat\ncats\ncat", {"class_names": NAMES}, "Did you mean 'cat'"),
        ("cat\ncrane\ncat", {"class_names": NAMES}, r"classes \[3, 4\]"),
        ("cat\ncat\ncat", {"class_names": NAMES[:4]}, "4 class names for 5"),
        ("\n\n", {}, "no labels"),
        ("file,label\n", {}, "no labels"),
        ("label\nn/a\n2\n0\n1", {}, "line 2: 'n/a'"),
    ],
)
def test_a_doubtful_list_is_an_error(labels_of, folder, text, options, message):
    with pytest.raises(DataError, match=message):
        labels_of(folder(FILES), text, **options)


def test_a_class_named_like_a_header_is_a_label(labels_of):
    assert labels_of(SAMPLES, "y\nx\ny", classes=2, class_names=["x", "y"]) == [1, 0, 1]


def test_a_name_that_two_files_have(labels_of, folder):
    data = folder(["x/a.npy", "y/a.npy"])
    assert labels_of(data, "y/a.npy,1\nx/a.npy,2") == [2, 1]
    with pytest.raises(DataError, match=r"could be x/a\.npy or y/a\.npy"):
        labels_of(data, "a.npy,1\na.npy,2")


def test_files_named_by_number(labels_of, folder):
    data = folder(["1.npy", "2.npy", "10.npy"])
    assert labels_of(data, "1,2\n2,1\n10,2") == [2, 2, 1]
    with pytest.raises(DataError, match=r"whether 10\.npy comes before or after 2\.npy"):
        labels_of(data, "2\n1\n2")


def test_labels_that_count_from_one(labels_of, dataset):
    assert labels_of(SAMPLES, "3\n1\n5", first_label=1) == [2, 0, 4]
    assert "--first-label 1" in dataset(SAMPLES, (1, 2), classes=3, labels=[1, 2, 1]).label_note


@pytest.mark.parametrize("labels", [[2, 0, 1], np.array([[2.0], [0], [1]]), np.eye(5)[[2, 0, 1]]])
def test_label_arrays(labels_of, folder, tmp_path, labels):
    data = folder(FILES)
    np.save(data / "truth.npy", labels)
    np.savez(tmp_path / "both.npz", images=SAMPLES, labels=labels)
    assert labels_of(SAMPLES, labels=labels) == [2, 0, 1]
    assert labels_of(data, labels=data / "truth.npy") == [2, 0, 1]
    assert labels_of(tmp_path / "both.npz") == [2, 0, 1]
    assert labels_of(zip(SAMPLES, labels, strict=True)) == [2, 0, 1]
    assert labels_of([[SAMPLES[:2], labels[:2]], [SAMPLES[2:], labels[2:]]]) == [2, 0, 1]


@pytest.mark.parametrize("labels", [[1, 2], [1, 2, 3, 4]])
def test_an_iterator_needs_one_label_for_each_sample(labels_of, labels):
    with pytest.raises(DataError, match="Give one for each"):
        labels_of(iter(SAMPLES), labels=labels)


def test_the_keys_of_a_dict_are_not_taken_as_labels(labels_of):
    with pytest.raises(DataError, match="are a dict"):
        labels_of(SAMPLES, labels={0: 2, 1: 0, 2: 1})


def test_labels_follow_their_samples_under_a_cap(labels_of):
    assert labels_of(np.zeros((8, 2)), classes=8, labels=range(8), samples=3) == [0, 1, 4]


@pytest.mark.parametrize(
    ("folders", "options", "expected"),
    [
        (["10", "2", "7"], {"classes": 11}, [10, 2, 7]),
        (["1", "2", "3"], {"classes": 3, "first_label": 1}, [0, 1, 2]),
        (["n02", "n01", "n03"], {"classes": 3}, [0, 1, 2]),
        (["cat", "n01440764"], {"class_names": NAMES}, [1, 0]),
    ],
)
def test_class_folders(labels_of, folder, folders, options, expected):
    assert labels_of(folder(f"{name}/images/a.npy" for name in folders), **options) == expected


@pytest.mark.parametrize(
    ("folders", "note"), [(["cat", "dog"], "2 for 3 classes.*--class-names"), (["1", "2", "3"], "--first-label 1")]
)
def test_folders_that_do_not_fit_the_classes_give_no_labels(dataset, folder, folders, note):
    samples = dataset(folder(f"{name}/a.npy" for name in folders), (1, 2), classes=3)
    assert all(batch.labels is None for batch in samples)
    assert re.search(note, samples.label_note)


def test_labels_are_not_read_unless_they_are_wanted(labels_of):
    assert labels_of(SAMPLES, "for other samples", classes=None) is None
