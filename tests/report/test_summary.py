import csv

import numpy as np
import pytest

from advjax import attacks, detectors
from advjax.data import Dataset
from advjax.evaluation.detection import Protocol, split
from advjax.evaluation.story import PLAIN, Story
from advjax.evaluation.study import Plan, conduct
from advjax.report import folder, summary
from tests.evaluation.thresholds import GUARDED, MODEL, RANDOM, RangeGuard, make_images
from tests.problems import KEY


def run_study(model, means, chosen, targeted=False):
    data = Dataset(*make_images(means), targets=np.full(len(means), 2, np.int32))
    plan = Plan(
        images=99, detector_images=1, fpr=0.1, curve_points=3, batch_size=None, targeted=targeted
    )
    study = conduct(model, data, chosen, None, plan, radii={"linf": 0.2, "l2": 1}, key=KEY)
    return study, summary.summarise(study)


def collect_accuracies(figures):
    worst, each_attack = figures["worst_case"], figures["attacks"].values()
    parts = [figures, *worst["norms"].values(), *each_attack]
    return [
        worst["union"]["value"],
        *(part["robust_accuracy"]["value"] for part in parts),
        *(accuracy for attack in each_attack for accuracy in attack["curve"]["accuracy"]),
        *(attack["not_broken"] / figures["images"] for attack in each_attack),
    ]


def get_counts(attack):
    return [attack[name] for name in ("broken", "not_broken", "already_misclassified")]


def test_a_rejected_clean_image_is_an_error_in_every_figure(tmp_path):
    study, figures = run_study(GUARDED, [0.45, 0.2, 0.05, 0.6], {"FGSM": attacks.FGSM(eps=0.09)})
    assert figures["clean_accuracy"]["value"] == max(collect_accuracies(figures)) == 0.5
    assert figures["robust_accuracy"]["value"] == 0.25
    assert get_counts(figures["attacks"]["FGSM"]) == [1, 1, 2]
    assert figures["attacks"]["FGSM"]["curve"]["accuracy"] == [0.5, 0.5, 0.25, 0.25]
    folder.write(tmp_path, study, figures, {})
    rows = list(csv.DictReader((tmp_path / "per_image.csv").read_text().splitlines()))
    assert [row["status"] for row in rows[:3]] == ["broken", "not broken", "already misclassified"]
    assert [row["clean_prediction"] for row in rows] == ["0", "0", "3", "1"]


def test_a_misclassified_image_that_misses_its_target_is_not_robust():
    chosen = {"FGSM": attacks.FGSM(eps=0.09)}
    _, figures = run_study(MODEL, [0.45, 0.2, 0.6, 0.75], chosen, targeted=True)
    assert figures["clean_accuracy"]["value"] == max(collect_accuracies(figures)) == 0.5
    assert get_counts(figures["attacks"]["FGSM (targeted)"]) == [0, 2, 2]


def test_on_a_random_model_no_accuracy_under_attack_exceeds_the_clean_accuracy():
    means = [0.5] * 28 + [0.05] * 4
    study, figures = run_study(RangeGuard()(RANDOM), means, {"FGSM": attacks.FGSM(eps=0.001)})
    assert 0 < max(collect_accuracies(figures)) <= figures["clean_accuracy"]["value"] < 0.8
    assert (study.outcomes["FGSM"].result.distance[~study.correct] == 0).all()
    assert study.predictions[28:].tolist() == [3] * 4


def test_an_attack_with_a_radius_gives_no_median_distance():
    _, figures = run_study(MODEL, [0.42] * 4, {"FGSM": attacks.FGSM(eps=0.3)})
    assert figures["attacks"]["FGSM"]["curve"]["accuracy"] == [1, 0, 0, 0]
    assert figures["attacks"]["FGSM"]["median_distance"] is None
    assert figures["worst_case"]["norms"]["linf"]["median_distance"] is None


def test_a_median_distance_comes_from_an_attack_that_minimises_that_norm():
    chosen = {"FGSM": attacks.FGSM(eps=0.3), "DeepFool": attacks.DeepFool(norm="l2")}
    _, figures = run_study(MODEL, [0.45, 0.42, 0.15, 0.6], chosen)
    norms, minimum_norm = figures["worst_case"]["norms"], figures["attacks"]["DeepFool"]
    assert norms["linf"]["median_distance"] is None
    for found in (norms["l2"], minimum_norm):
        assert found["median_distance"] == pytest.approx(0.08 * 4, rel=0.03)
    assert (minimum_norm["eps"], minimum_norm["robust_accuracy"]["value"]) == (1, 0.25)


def test_the_worst_case_is_never_above_a_curve():
    chosen = {"weak": attacks.BIM(eps=0.1, steps=1, step_size=0.01), "wide": attacks.FGSM(eps=0.3)}
    _, figures = run_study(MODEL, [0.42, 0.42, 0.42, 0.25], chosen)
    assert figures["attacks"]["weak"]["robust_accuracy"]["value"] == 1
    assert figures["attacks"]["wide"]["curve"]["accuracy"] == [1, 0.25, 0.25, 0]
    assert figures["robust_accuracy"]["value"] == 0.25


@pytest.mark.slow
def test_the_story_counts_neither_rejected_nor_misclassified_images_as_robust():
    class FittedDarkness(detectors.FittedDetector):
        def measure(self, look, key):
            return -look.image.mean()

    class Darkness(detectors.Detector):
        def learn(self, material):
            return FittedDarkness(model=material.model)

    # Tested: a rejected, a misclassified, a breakable and a robust image.
    data = Dataset(*make_images([0.05, 0.501, 0.45, 0.3] + [0.2] * 20))
    story = Story({PLAIN: MODEL}, split(data, np.arange(24), 4, 10, None, 0), {"linf": 0.1}, KEY)
    story.detector(Darkness(), Protocol(adaptive_steps=2, limited=False), fpr=0.1)
    for row in ("zero_knowledge", "perfect_knowledge"):
        assert story.detection["adaptive"][row]["value"] == 1 / 3
        assert (story.rows[row]["value"], story.rows[row]["images"]) == (0.25, 4)
