import csv
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from advjax import data
from advjax.core.errors import InputError
from advjax.core.files import as_cell
from advjax.data import csv_table
from tests.problems import ASSETS, needs_assets

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    (root := tmp_path_factory.mktemp("set")).joinpath("images").mkdir()
    for index, name in enumerate(["a.png", "b.PNG", "007.bmp", "twin.png", "twin.bmp"]):
        Image.new("L", (3, 2), index).save(root / "images" / name)
    return root


@pytest.fixture
def load(root):
    def load(text, *arguments, **options):
        (root / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return data.csv(root, *arguments, **options)

    return load


@pytest.mark.parametrize(
    "text",
    [
        "file,label\nb.PNG,305\n007.bmp,0",
        "\ufeffFile Name;Class ID\r\nb;305,0\r\n;\r\n7;0\r\n\r\n",
        "My labels, 2024\n\n\tIMAGE\tLabel \n\t B.png\t305.0\n\t007\t 0\n",
        "sep=;\rpath;y\rimages\\b.PNG;305\rpath;y\r./images/007.bmp;0\r",
        ',id,filename,target\n0,a,"b.PNG",305\n1,a, "007.bmp",0,,\n',
        "file,label,label_id\nb,beetle,305\n007,tench,0",
        "file,label\nb,3.050000000000000000e+02\n007,0E+00",
        "file,label,split\nb,305,test.\n007,0,ｔｅｓｔ\na,1,train",
        "filename,x,y,target\nb,4,17,305\n007,9,2,0",
        "image,X,Y,class_id,class\nb,4,17,305,beetle\n007,9,2,0,tench",
        "file,y,class_name\nb,305,beetle\n007,0,tench",
        "file,target,target_name\nb,305,beetle\n007,0,tench",
        "file,image,label,category\nb,a.png,305,1\n007,b.png,0,1",
        "path,filename,true_label,label\nimages/b.PNG,b,305,1\nimages/007.bmp,7,0,1",
        "ImageId,TrueLabel,TargetClass\nb,306,2\n007,1,3",
        "file,label,author\nb,305,Zoë\n007,0,".encode("cp1252"),
    ],
)
def test_ways_of_saving_give_one_result(load, text):
    images, labels = load(text)
    assert (images[:, 0, 0, 0].tolist(), labels.tolist()) == ([1, 2], [305, 0])


def test_targets_and_names(load):
    loaded = load("file,label,label_name,target,target_name\na,5,'=cat,2,dog\nb,2,dog,9,owl")
    assert loaded.targets.tolist() == [2, 9]
    assert loaded.class_names == {2: "dog", 5: "=cat", 9: "owl"}
    assert loaded.files.tolist() == ["a", "b"]
    assert load("file,label,target\na,1,\n").targets is None
    assert load("ImageId,TrueLabel,TargetClass\na,306,779").targets.tolist() == [778]


def test_textual_labels_and_splits(load):
    text = "file,class,split\na,dog,Train\nb,cat,train\n007,dog,Valid\ntwin.png,,unlabelled"
    assert load(text, "train").labels.tolist() == [1, 0]
    assert load(text).labels.tolist() == [1]
    assert load(text).class_names == {0: "cat", 1: "dog"}
    assert load(text, class_names=["ant", "Cat", "x", "Dog"]).labels.tolist() == [3]


def test_a_table_for_each_split(root, tmp_path):
    (tmp_path / "train.csv").write_text("file,label\na,cat\nb,dog")
    (tmp_path / "test.csv").write_text("file,label\n007,dog")
    for path in (tmp_path, tmp_path / "test.csv"):
        assert data.csv(path, root=root).labels.tolist() == [1]
    assert data.csv(tmp_path, "train", root=root / "images").labels.tolist() == [0, 1]
    with pytest.raises(InputError, match=r"no \.csv file"):
        data.csv(root / "images")


@pytest.mark.parametrize("name", ["{}_labels.csv", "labels-{}.tsv", "{}/labels.csv"])
def test_sibling_tables_share_their_labels(root, tmp_path, name):
    train, test = (tmp_path / name.format(split) for split in ("train", "test"))
    for path, rows in ((train, "a,ant\nb,bee\n007,cat"), (test, "a,ant\n007,cat")):
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"file,label\n{rows}")
    loaded = data.csv(test, root=root)
    assert (loaded.labels.tolist(), loaded.class_count) == ([0, 2], 3)
    train.write_text("file,label\na,ant,bee")
    with pytest.raises(InputError, match=r"depend on the classes of .*train.*Line 2"):
        data.csv(test, root=root)


@pytest.mark.parametrize("cell", ["a", '"\n"'])
def test_row_length_is_limited(load, monkeypatch, cell):
    monkeypatch.setattr(csv_table, "MAX_ROW_CHARACTERS", 50)
    assert len(load("file,label\n" + "a,1\n" * 50).labels) == 50
    with pytest.raises(InputError, match="line 2 exceeds the limit of 50"):
        load("file,label\n" + f"{cell}," * 50)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a.png,1\nb.PNG,2", "Add such a header"),
        ("file,label\na,1".encode("utf-16"), "CSV UTF-8"),
        ("file,label\na,café\nb,x".encode("cp1252"), "Line 2 is not UTF-8"),
        ("file,label\n", "no rows"),
        ("file,label,Label\na,1,2", "Two columns"),
        ("file,x,y\na,1,2", "'x' and 'y' look like coordinates"),
        ("file,y,target\na,12,0\nb,30,1", "'y' and 'target' differ.* the label"),
        ("file,y,class_name\na,12,cat\nb,30,cat", "'y' and 'class_name' differ"),
        ("file,class,category\na,cat,pet\nb,dog,pet", "'class' and 'category' differ"),
        ("file,class_id,class_index\na,1,0\nb,2,1", "'class_id' and 'class_index' differ"),
        ("file,label,ground_truth\na,1,1\nb,1,0", "'label' and 'ground_truth' differ"),
        ("file,label,category_id\na,cat,1\nb,dog,1", "'label' and 'category_id' differ"),
        ("file,label,target,target_class\na,1,1,2", "either could be the target"),
        ("id,name,label\n7,a.png,1", "'id' and 'name' differ.* the file"),
        ("path,image,label\na.png,b.PNG,1", "'path' and 'image' differ"),
        ("file,label,set,subset\na,1,test,test\nb,1,train,test", "either could be the split"),
        ("file,label\na,0\nb,999999999", "label 999999999 exceeds the limit"),
        ("file,label,target\na,0,3000000", "label 3000000 exceeds the limit"),
        ("file,label\nx.png,1\na,1\ny,2", r"x\.png \(line 2\), y \(line 4\)"),
        ("file,label\ntwin,1", "twin.bmp, twin.png"),
        ("file,label\na,1\na.png,2", "more than one label"),
        ("file,label\na,cat\nb,#N/A\n007", "no label on line 3, 4"),
        ("file,label,target\na,1,2\nb,1,", "no target on line 3"),
        ("file,label\na,1\nb,1O", "'1O' on line 3"),
        ("file,label\na,1.23E+03\nb,1.5e+00", r"'1.23E\+03' on line 2, '1.5e\+00' on line 3"),
        ("file,label\na,cat\nb,cat.\n007,dog", "spelt alike"),
        ("file,label\na,-1\nb,1", "'-1' on line 2"),
        ("file,label\na,1.000\nb,2.5", "'1.000' on line 2, '2.5' on line 3"),
        ("file,label\na,tench, Tinca tinca", "Line 2 has more cells"),
        ('file,label,note\na,1,"open\nb,2,x', "Line 2 .* quotes"),
        ("file,label,split\na,1,train", "no split 'test'"),
        ("file,label,split\na,1,test\nb,1,", "no split on line 3"),
        ("ImageId,TrueLabel\na,306", "counts labels from 1"),
    ],
)
def test_refusals(load, text, cause):
    with pytest.raises(InputError, match=cause):
        load(text)


def test_labels_that_gainsay_the_model_are_refused(load):
    with pytest.raises(InputError, match="cat is 1, not 0, dog is 2, not 1"):
        load("file,label,label_name\na,1,cat\nb,2,dog", class_names=["cat", "dog", "owl"])


def test_one_shifted_label_among_many_is_refused(load):
    known = [f"class {label}" for label in range(30)]
    names = known[:28] + known[29:]
    rows = [f"a,{label},{name},train" for label, name in enumerate(names)]
    with pytest.raises(InputError, match="class 29 is 28, not 29"):
        load("\n".join(["file,label,label_name,split", "b,0,,test", *rows]), class_names=known)


def test_imagenet_homonyms_are_no_conflict(load):
    known = dict.fromkeys(range(1000), "other") | {134: "crane bird", 517: "crane"}
    assert load("file,label,label_name\na,134,crane", class_names=known).labels.tolist() == [134]


NAMES = st.text("ab =,;\"'\né@", min_size=1, max_size=6).filter(
    lambda name: name == name.strip() and name[0] != "'"
)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    st.lists(
        st.tuples(st.integers(0, 10**6), NAMES), min_size=3, max_size=3, unique_by=lambda p: p[0]
    ),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.permutations(["file", "label", "label_name"]),
)
def test_whatever_a_csv_writer_saves_is_read_back(root, classes, delimiter, quoting, columns):
    writer = csv.DictWriter(text := io.StringIO(), columns, delimiter=delimiter, quoting=quoting)
    writer.writeheader()
    for file, (label, name) in zip(["a", "b", "007"], classes, strict=True):
        writer.writerow({"file": file, "label": label, "label_name": as_cell(name)})
    (root / "other.csv").write_bytes(text.getvalue().encode())
    loaded = data.csv(root / "other.csv")
    assert loaded.labels.tolist() == [label for label, _ in classes]
    assert loaded.class_names == dict(classes)


@needs_assets
def test_the_competition_photographs():
    folder = ASSETS / "data" / "imagenet_nips17"
    loaded = data.csv(folder, size=224)
    assert loaded.images.shape == (120, 224, 224, 3)
    assert (loaded.labels[0], loaded.targets[0], loaded.class_names[305]) == (
        305,
        778,
        "dung beetle",
    )
    with Image.open(folder / "images" / loaded.files[-1]) as last:
        np.testing.assert_array_equal(loaded.images[-1], last)
