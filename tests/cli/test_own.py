"""The user's own model, data, attack and detector, with no edit to advjax."""

import csv
import sys

import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from PIL import Image

import advjax
from tests.cli.commands import command, results_in, results_of
from tests.problems import ASSETS, needs_assets

CODE = """
import jax.numpy as jnp
import numpy as np
from flax import nnx

import advjax
from advjax import detectors, engine


class Net(nnx.Module):
    def __init__(self, classes, rngs):
        self.linear = nnx.Linear(3, classes, use_bias=False, rngs=rngs)

    def __call__(self, x):
        return self.linear(x.sum(axis=(1, 2)))


def in_numpy(images):
    return np.sum(images, axis=(1, 2))


class Redden(advjax.Attack):
    access, norm = "labels", "linf"
    eps: float

    def init(self, oracle):
        return engine.Point(jnp.clip(oracle.image + self.eps * jnp.array([1, -1, -1]), 0, 1))

    def step(self, state, oracle):
        return state


class Needy(Redden):
    colour: int


class Rooted(advjax.defenses.Defense):
    eps: float
    function: object = advjax.static(default=jnp.sqrt)

    def shown(self, images, key):
        return self.function(images + self.eps)


class FittedRedness(detectors.FittedDetector):
    def measure(self, look, key):
        return look.image[..., 0].mean()


class Redness(detectors.Detector):
    def learn(self, material):
        return FittedRedness(model=material.model)
"""
CONFIGS = {
    "attack/redden": "_target_: researcher.Redden\neps: 0.2",
    "detector/redness": "_target_: researcher.Redness",
    "detector/surest": "defaults: [softmax, _self_]\nstatistic: max",
    "defense/rooted": "_target_: researcher.Rooted\neps: 0.1",
    "attack/short": "_target_: researcher.Needy",
    "model/service": "_target_: advjax.models.load_callable\nfunction: researcher.in_numpy",
}
NAMES = ["<i>red</i>", "=green", "blue"]
DATA = ["-cd", "conf", "data=csv", "data.path=photos", "verdict=none", "compare=none"]
OWN = [*DATA, "model=own", "model.module=researcher.Net", "model.path=weights"]
OWN += ["+model.arguments.classes=3", "curve_points=1"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("own")
    for name, text in CONFIGS.items():
        (home / "conf" / name).parent.mkdir(parents=True, exist_ok=True)
        (home / "conf" / f"{name}.yaml").write_text(text)
    (home / "conf" / "researcher.py").write_text(CODE)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(
            home / "weights", nnx.State({"linear": {"kernel": nnx.Param(np.eye(3, dtype="f4"))}})
        )
    _, images, labels = advjax.models.toy_problem(90)
    (home / "photos").mkdir()
    rows = [("file", "label", "label_name", "target")]
    for i, (image, label) in enumerate(zip(images, labels, strict=True)):
        Image.fromarray(np.uint8(255 * image)).save(home / "photos" / f"{i}.png")
        rows.append((f"{i}.png", label, NAMES[label], (label + 2) % 3))
    with (home / "photos" / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    yield home
    sys.modules.pop("researcher", None)


@pytest.mark.slow
def test_an_own_attack_and_detector_meet_an_own_model(home, monkeypatch):
    choices = ["attack=redden", "detector=redness", "protocol.adaptive_images=0"]
    results = results_of(home, monkeypatch, *choices, base=OWN)
    assert (results["norm"], results["eps"]) == ("linf", 0.2)
    assert (results["attacks"]["Redden"]["broken"], results["robust_accuracy"]["value"]) == (
        60,
        1 / 3,
    )
    assert results["detector"]["attacks"]["Redden"]["auroc"] == 1
    page = (home / "last" / "report.html").read_text()
    assert "&lt;i&gt;red&lt;/i&gt;" in page
    assert "<i>" not in page
    rows = list(csv.DictReader((home / "last" / "per_image.csv").read_text().splitlines()))
    assert [rows[1][name] for name in ("file", "label_name")] == ["1.png", "'=green"]


def test_the_leaderboard_takes_own_choices(home, monkeypatch):
    choices = ["task=leaderboard", "leaderboard.detectors=[redness,surest]", "~leaderboard.attacks"]
    choices += ["+leaderboard.attacks={red:{attack:redden}}", "protocol.adaptive_images=0"]
    results = results_of(home, monkeypatch, *choices, base=OWN)
    assert results["detectors"]["redness"]["attacks"]["red"]["auroc"] == 1
    assert results["detectors"]["surest"]["status"] == "done"
    assert not (home / "cache" / "detectors").exists()


@pytest.mark.slow
def test_examples_reach_the_datas_targets_and_survive_as_pngs(home, monkeypatch):
    choices = ["attack=bim", "attack.eps=0.1", "targeted=true", "png=true", "images=9"]
    assert (
        results_of(home, monkeypatch, *choices, base=OWN)["attacks"]["BIM (targeted)"]["broken"]
        == 9
    )
    saved = advjax.data.csv(home / "last" / "png" / "BIM_targeted")
    seen = advjax.predict(advjax.models.toy_problem()[0], saved.images)
    assert seen.tolist() == ((saved.labels + 2) % 3).tolist() == saved.targets.tolist()
    assert np.bincount(saved.labels).tolist() == [3, 3, 3]
    results_of(home, monkeypatch, *choices, "png=false", "targeted=false", base=OWN)
    assert not list(home.glob("last/png/*/*"))


@pytest.mark.slow
def test_a_defence_that_cannot_be_saved_loses_no_results(home, monkeypatch):
    choices = ["model=mlp", "model.hidden=[]", "training.epochs=1", "defense=rooted", "attack=fgsm"]
    results = results_of(home, monkeypatch, *choices, "curve_points=1", base=DATA)
    assert any("The model was not saved" in warning for warning in results["warnings"])


def test_a_missing_option_is_named(home, monkeypatch):
    with pytest.raises(SystemExit, match="Needy needs colour"):
        results_of(home, monkeypatch, "attack=short", base=OWN)


@pytest.mark.slow
def test_a_callable_is_a_victim_of_queries_and_of_transfer(home, monkeypatch):
    choices = ["model=callable", "model.function=researcher.in_numpy", "attack=square", "images=6"]
    choices += ["attack.eps=0.2", "curve_points=1"]
    assert results_of(home, monkeypatch, *choices, base=DATA)["robust_accuracy"]["value"] == 0
    choices = ["task=transfer", "transfer.models=[service]", "attack=fgsm", "attack.eps=0.2"]
    rates = results_of(home, monkeypatch, *choices, base=OWN)["transfer"]
    assert list(rates) == ["weights"]
    assert rates["weights"]["service"]["value"] == 1


@pytest.mark.slow
@needs_assets
def test_one_command_evaluates_a_pretrained_resnet_on_photographs(tmp_path):
    line = ["task=evaluate", "verdict.eps=4/255", "model=pretrained", "hydra.run.dir=run"]
    line += ["model.name=timm/resnet18.a1_in1k", "data=csv"]
    line += [f"data.path={ASSETS / 'data' / 'imagenet_nips17'}"]
    output = command(tmp_path, *line, JAX_DISABLE_MOST_OPTIMIZATIONS="0")
    assert "(97 correct)" in " ".join(output.split())
    assert results_in(tmp_path / "run")["robust_accuracy"]["value"] == 0
    assert "dung beetle" in (tmp_path / "run" / "per_image.csv").read_text()
