import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from advjax import data
from advjax.core.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")


def make(root, names):
    """Each image's brightness is its position in `names`."""
    for index, name in enumerate(names.split() if isinstance(names, str) else names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (3, 2), index).save(root / name, "PNG")
    return root


def labels_of(*arguments, **options):
    return data.folder(*arguments, **options).labels.tolist()


def test_sorted_classes_with_nested_folders_and_strays(tmp_path):
    make(tmp_path, "Zebu/a.PNG ant/b.png ant/deep/a.jpeg bee/no_suffix bee/scan.dat")
    make(tmp_path, "__MACOSX/ant/b.png ant/.ipynb_checkpoints/b.png .git/x.png")
    for stray in (".DS_Store", "ant/Thumbs.db", "ant/notes.txt", "ant/._b.png", "README"):
        (tmp_path / stray).write_text("P1 BMW notes")
    (tmp_path / "ant/deep/loop").symlink_to(tmp_path / "ant")
    loaded = data.folder(tmp_path, "train")
    assert loaded.images[:, 0, 0, 0].tolist() == [0, 1, 2, 3, 4]
    assert loaded.labels.tolist() == [0, 1, 1, 2, 2]
    assert loaded.labels.dtype == "int32"
    assert loaded.class_names == {0: "Zebu", 1: "ant", 2: "bee"}
    assert loaded.files[2] == "ant/deep/a.jpeg"


def test_splits_share_their_labels(tmp_path):
    make(tmp_path, "Train/a/1.png Train/b/1.png Train/c/1.png validation/c/1.png")
    assert labels_of(tmp_path, "train") == [0, 1, 2]
    assert labels_of(tmp_path) == labels_of(tmp_path / "validation") == [2]
    make(tmp_path, "test/b/1.png")
    assert (labels_of(tmp_path), labels_of(tmp_path, "val")) == ([1], [2])


@pytest.mark.parametrize("directory", ["{}_images", "seg-{}", "{}2017", "{}/images"])
def test_sibling_directories_share_their_labels(tmp_path, directory):
    train, test = (tmp_path / directory.format(split) for split in ("train", "test"))
    make(train, "a/1.png b/1.png c/1.png")
    make(test, "a/1.png c/1.png")
    make(tmp_path / "train_other", "0/1.png")
    assert labels_of(test) == [0, 2]
    with pytest.raises(InputError, match="training split lacks the classes d"):
        data.folder(make(test, "d/1.png"))


def test_only_sorted_labels_must_match_the_class_count(tmp_path):
    named, numbered = make(tmp_path / "x", "a/1.png c/1.png"), make(tmp_path / "y", "0/a 2/a")
    data.folder(named).check_class_count(2)
    for class_count in (1, 3):
        with pytest.raises(InputError, match=rf"2 classes \(a, c\).* model has {class_count}"):
            data.folder(named, limit=1).take([0]).check_class_count(class_count)
    for loaded in (data.folder(named, class_names=list("abc")), data.folder(numbered)):
        assert (loaded.labels.tolist(), loaded.class_count) == ([0, 2], None)


def test_train_may_be_a_class(tmp_path):
    assert labels_of(make(tmp_path, "bus/1.png train/1.png truck/1.png")) == [0, 1, 2]


def test_numbers_are_labels(tmp_path):
    assert labels_of(make(tmp_path, "02/a.png 10/a.png 7/a.png")) == [2, 10, 7]
    assert labels_of(tmp_path, class_names=list("abcdefghijk")) == [2, 10, 7]
    assert labels_of(tmp_path, class_names=["7", "10", "02"]) == [2, 1, 0]


def test_class_names_match_loosely(tmp_path):
    make(tmp_path, "Dung_Beetle/a.png tench/a.png")
    assert labels_of(tmp_path, class_names={0: "tench, Tinca tinca", "305": "dung beetle"}) == [
        305,
        0,
    ]


@pytest.mark.parametrize(
    ("names", "known", "cause"),
    [
        ("cat/1.png dgo/1.png", ["dog", "cat"], "but not dgo"),
        ("n01440764/1.png n02102040/1.png", list("abc"), "None of its 2 classes"),
        ("Hund/1.png Katze/1.png", ["cat", "dog"], "None of its 2 classes"),
        ("0/1.png 20240101/1.png", None, "label 20240101 exceeds the limit"),
        ("a/1.png b/1.png", {0: "a", 2**40: "b"}, "exceeds the limit"),
        ("crane/1.png", ["crane", "crane"], "several labels"),
        ("1/a.png 2/a.png other/a.png", None, "not whole numbers from 0: other"),
        ("-1/a.png 1/a.png", None, "not whole numbers from 0: -1"),
        ("images/1.png", None, "single class"),
        ("train/b/1.png train/c/1.png test/a/1.png", None, "training split lacks the classes a"),
        ("train/a/1.png train/b/1.png", None, "no split 'test'; set split to one of train"),
        ("train/a/1.png train/b/1.png test/1.png", None, r"no class \(1.png\)"),
        ("1.png 2.png", None, "data.csv"),
        ("big_cat/1.png Big__Cat/1.png", None, "spelt alike"),
        ("", None, "no images"),
    ],
)
def test_doubtful_labels_are_refused(tmp_path, names, known, cause):
    with pytest.raises(InputError, match=cause):
        data.folder(make(tmp_path, names), class_names=known)


def test_guesses_and_omissions_are_told(tmp_path):
    make(tmp_path, "Hund/1.png Katze/1.png")
    assert labels_of(tmp_path, class_names=["LABEL_0", "LABEL_1"]) == [0, 1]
    (tmp_path / "Affe").mkdir()
    assert labels_of(tmp_path, class_names=["Katze", "Hund"]) == [1, 0]
    with pytest.warns(UserWarning, match="no images, but each takes a label: Affe"):
        assert labels_of(tmp_path) == [1, 2]
    with pytest.warns(UserWarning, match=r"left out: cover\.png"):
        labels_of(make(tmp_path, "cover.png"), class_names=["Katze", "Hund"])


def test_imagenet_needs_all_its_folders_for_sorted_order(tmp_path):
    make(tmp_path, [f"n{index:08}/a.png" for index in range(10)])
    with pytest.warns(UserWarning, match="sorted order"):
        labels_of(tmp_path)
    make(tmp_path, [f"n{index:08}/a.png" for index in range(1000)])
    names = [f"class {index}" for index in range(1000)]
    loaded = data.folder(tmp_path, class_names=names, limit=3)
    assert [int(file[1:9]) for file in loaded.files] == loaded.labels.tolist()
    assert loaded.class_names[305] == "class 305"


def test_paths_that_are_no_folder(tmp_path):
    for path in (tmp_path / "absent", make(tmp_path, "a.png") / "a.png", None):
        with pytest.raises(InputError, match="path"):
            data.folder(path)


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(
    st.lists(st.text("abé字-", min_size=1, max_size=3), min_size=2, max_size=6, unique=True),
    st.data(),
)
def test_each_image_keeps_its_class(classes, draws):
    members = draws.draw(st.lists(st.sampled_from(classes), min_size=1, max_size=8))
    limit = draws.draw(st.integers(1, 9))
    with tempfile.TemporaryDirectory() as root:
        test = [f"test/{name}/{index}.png" for index, name in enumerate(members)]
        make(Path(root), test + [f"train/{name}/0.png" for name in classes])
        for known, order in ((None, sorted(classes)), (classes, classes)):
            images, labels = data.folder(root, class_names=known, limit=limit)
            assert len(set(images[:, 0, 0, 0])) == min(limit, len(members))
            assert [order[label] for label in labels] == [members[i] for i in images[:, 0, 0, 0]]
