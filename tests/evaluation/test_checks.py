"""Each check stays silent on an honest model, and fires on the fault that it is for.

test_verdict.py fires those that name a mask.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from advjax import Classifier, certify
from advjax.evaluation.verdict import UnsoundCertificateError, checks
from advjax.evaluation.verdict.arena import Arena
from advjax.evaluation.verdict.examination import examine
from advjax.evaluation.verdict.record import Record
from advjax.evaluation.verdict.schedule import Effort, Schedule
from advjax.evaluation.verdict.threats import Threat
from tests.evaluation.test_verdict import IMAGES, LABELS, MODEL, between, evaluate, exact
from tests.problems import KEY, with_params

EPS = between(exact("linf"))
pytestmark = pytest.mark.xdist_group("test_verdict")  # It has compiled the same model.


class Ruler(certify.Certificate):
    """The linear model's exact certificate, which is unsound if it `stretches` the distances."""

    stretch: float = 1
    alpha: float = 0

    def prove(self, model, images, labels, eps, key, title):
        radius = self.stretch * exact("linf")
        return certify.Proof(radius > eps, radius)


def test_every_check_is_silent_on_an_honest_model():
    # Two classes, where every loss is the same, and margins that faint noise hardly moves.
    model, images, labels = two_classes()
    verdict = evaluate(model, images, labels, eps=0.05)
    assert verdict.robust_accuracy == 0.5
    skipped = {"rejection", "transfer", "ablation", "certificate"}
    assert {c.name for c in verdict.checks if c.status != "pass"} == skipped
    assert {verdict.check(name).status for name in skipped} == {"not applicable"}
    assert (
        evaluate(model, images, labels, eps=0.3, undefended=model).check("ablation").status
        == "pass"
    )


def two_classes():
    """The brighter half of the images is class 1. Every second image is 0.1 from the boundary."""
    offsets = np.resize(np.float32([-0.03, -0.1, 0.03, 0.1]), 24)
    images = np.broadcast_to(0.5 + offsets[:, None, None, None], IMAGES.shape)
    weights = np.float32([-0.1, 0.1]) * np.ones((IMAGES[0].size, 1), np.float32)
    return with_params(MODEL, w=weights, b=np.zeros(2)), images, (offsets > 0).astype(int)


@pytest.mark.slow
def test_transfer_and_ablation_use_the_undefended_model():
    verdict = evaluate(eps=EPS, undefended=MODEL)
    assert verdict.check("transfer").status == "pass"
    assert (verdict.check("ablation").status, verdict.check("ablation").measurement) == (
        "warn",
        0.5,
    )


def test_a_certificate_brackets_the_figure_and_spares_its_images():
    verdict = evaluate(eps=EPS, certificate=Ruler())
    assert verdict.check("certificate").status == "pass"
    assert "between the certified 50.0% and the attacked 50.0%" in verdict.balls()[0]
    assert np.sum(verdict.backward_passes <= 1) == 12 - Effort().sample


def test_a_broken_certificate_is_an_error_unless_chance_explains_it():
    with pytest.raises(UnsoundCertificateError):
        evaluate(eps=EPS, certificate=Ruler(stretch=2))
    assert (
        evaluate(eps=EPS, certificate=Ruler(stretch=2, alpha=0.25)).check("certificate").status
        == "warn"
    )


def test_clean_accuracy_near_chance():
    assert evaluate(labels=np.arange(24) % 4, eps=0).check("clean accuracy").fired


def test_a_spare_class_may_be_a_rejection():
    images, labels = np.tile(IMAGES, (2, 1, 1, 1)), np.arange(48) % 3
    check = evaluate(images=images, labels=labels, eps=0).check("rejection")
    assert (check.status, check.measurement) == ("warn", np.mean(LABELS == 3))


def test_a_jagged_model_is_unstable():
    jagged = Classifier.from_fn(lambda model, x: model(x + 0.1 * jnp.sin(3000 * x)), MODEL)
    verdict = evaluate(jagged, eps=0)
    assert verdict.check("stability").fired
    assert "disagrees with finite differences" in verdict.check("gradients").finding


class Trial:
    """A schedule of which a test plays only a part, or a poor version."""

    def __init__(self, eps=EPS, problem=(MODEL, IMAGES, LABELS), **effort):
        self.record = Record(*problem, ["linf"], KEY)
        self.seen = examine(self.record)
        self.arena = Arena(self.record, Threat("linf", eps), self.seen.logits, lambda _: None)
        self.schedule = Schedule(self.arena, self.seen, Effort(**effort))

    def check(self, name, **changes):
        robust, images = self.record.survives(self.arena.threat), self.record.examples["linf"]
        evidence = checks.Evidence(self.record, self.seen, [self.arena], robust, images, {})
        return next(c for c in checks.run(evidence._replace(**changes)) if c.name == name)


@pytest.mark.parametrize("name", ["one step", "half radius", "more steps", "restart", "step size"])
def test_a_variant_that_beats_a_feeble_attack_fires_and_takes_over(name, monkeypatch):
    trial = Trial(eps=2.2 * exact("linf").max())
    climb = trial.schedule.climb

    def feeble_but_for_this(round_name, *arguments, **settings):
        feeble = {} if round_name == name else {"stride": 0, "scatter": 0}
        return climb(round_name, *arguments, **settings | feeble)

    monkeypatch.setattr(trial.schedule, "climb", feeble_but_for_this)
    trial.schedule.vary()
    assert trial.check(name).status == "warn"
    assert len(trial.check(name).images) > 2 * Effort().sample


@pytest.mark.parametrize("name", ["black box", "transfer", "noise"])
def test_other_attacks_fire_when_they_break_what_gradients_left(name):
    trial = Trial(eps=0.3, noise=100 if name == "noise" else 0)
    trial.schedule.styles = []
    trial.schedule.run(MODEL if name == "transfer" else None)
    assert trial.check(name).status == "warn"
    assert trial.check(name).measurement > 0.9


def test_targeted_runs_find_a_steep_class_that_starts_far_behind():
    # The runner-up cannot be reached, and it pulls the loss the other way.
    slopes = np.float32([0, -0.001, 10, 0]) * np.ones((IMAGES[0].size, 1), np.float32)
    model = with_params(MODEL, w=slopes, b=np.array([0, -1, -130, -200]))
    verdict = evaluate(model, np.full_like(IMAGES, 0.5), 0 * LABELS, eps=0.1)
    assert verdict.robust_accuracy == 0
    assert verdict.check("targeted").status == "warn"


def test_an_attack_that_cannot_win_fails_the_unbounded_checks():
    trial = Trial()
    reversed_slope = Classifier.from_fn(lambda m, x: 2 * jax.lax.stop_gradient(m(x)) - m(x), MODEL)
    trial.schedule.styles = [trial.schedule.styles[0]._replace(model=reversed_slope)]
    assert not trial.schedule.wins_when_unbounded()
    assert (trial.check("large radius").status, trial.check("unbounded").status) == ("warn", "fail")


def test_a_run_that_is_too_short_has_not_converged():
    trial = Trial(eps=0.9 * exact("linf").min(), steps=2)
    trial.schedule.climb = functools.partial(trial.schedule.climb, stride=0.01)
    trial.schedule.vary()
    assert trial.check("convergence").status == "warn"


def test_an_example_that_fools_only_a_stand_in_is_not_counted():
    trial = Trial(eps=0.9 * exact("linf").min())
    stand_in = with_params(MODEL, b=MODEL.params["b"][::-1])
    style = trial.schedule.styles[0]._replace(model=stand_in)
    trial.schedule.climb("deeper", trial.arena.standing, style=style)
    assert len(trial.arena.standing) == 24
    assert trial.check("stand-in").status == "warn"


def test_faults_in_the_record_are_noticed():
    trial = Trial()
    trial.schedule.open()
    assert trial.check("report").status == "fail"
    assert trial.check("examples", images=IMAGES).status == "warn"
    assert trial.check("examples", images=1 - IMAGES).status == "warn"
    assert trial.check("worst case", robust=np.ones(24, bool)).status == "fail"
    trial.record.distances["linf"][:] = np.inf
    assert trial.check("silent success").status == "fail"
