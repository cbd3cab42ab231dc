"""Classes whose logits are masked must not change what an attack finds."""

import jax.numpy as jnp
import numpy as np
import pytest

from advjax import Classifier, attacks
from tests.attacks.test_contract import CATALOGUE, IMAGES, LABELS, MODEL, assert_same, run
from tests.problems import CLASSES, KEY, convolutional

MASK_VALUES = (-1e9, np.finfo(np.float32).min, -np.inf)
UNMASKED = np.array([1, 2, 4, 6])  # The index of each of MODEL's classes among the 7.
ATTACKS = CATALOGUE | {
    "pgd-kl": attacks.PGD(eps=0.03, steps=12, loss="kl"),
    "pgd-plain-ce": attacks.PGD(eps=0.03, steps=12, loss="plain_ce"),
    "apgd-t": attacks.APGD(eps=0.01, steps=10, loss="dlr", target_classes=9, restarts=2),
    "fab": attacks.FAB(norm="l2", steps=10),
    "fab-t": attacks.FAB(steps=10, target_classes=9, restarts=2),
    "fab-published": attacks.FAB(steps=10, published=True),
    "autoattack": attacks.AutoAttack(eps=0.01, steps=12, square_steps=20),
    "jsma-probabilities": attacks.JSMA(gamma=0.6, saliency="probabilities"),
}
QUICK_CASES = {("apgd-t", False), ("jsma", True)}


def compute_masked_logits(params, images):
    """The mask is added, so the masked logits keep a gradient."""
    logits = convolutional(params, images)
    unused = 3 * logits[:, :1] + jnp.full(7, params["mask"])
    return unused.at[:, UNMASKED].set(logits)


def make_masked_model(mask_value):
    params = MODEL.params | {"mask": np.float32(mask_value)}
    return Classifier.from_fn(compute_masked_logits, params)


def list_cases():
    return [
        pytest.param(
            attack,
            targeted,
            id=name + "-targeted" * targeted,
            marks=[pytest.mark.slow] * ((name, targeted) not in QUICK_CASES),
        )
        for name, attack in ATTACKS.items()
        for targeted in (False, True)
        if not targeted or (attack.can_target and not vars(attack).get("target_classes"))
    ]


@pytest.mark.parametrize(("attack", "targeted"), list_cases())
def test_masked_classes_do_not_change_the_result(attack, targeted):
    targets = (LABELS + 1) % CLASSES if targeted else None
    expected = run(attack, targets=targets)
    assert expected.success.any()
    for mask_value in MASK_VALUES:
        model = make_masked_model(mask_value)
        masked_attack = attack.replace(source=model) if "source" in vars(attack) else attack
        result = run(
            masked_attack,
            model,
            labels=UNMASKED[LABELS],
            targets=UNMASKED[targets] if targeted else None,
        )
        assert_same(attack, result, expected)
        # A run towards a masked class ends at its start.
        skipped_run_count = attack.runs(7) - attack.runs(CLASSES)
        allowed = 1.1 * expected.forward_passes.mean() + 3 * skipped_run_count
        assert result.forward_passes.mean() <= allowed


@pytest.mark.slow
def test_masked_classes_do_not_change_a_patch():
    learner = attacks.Patch(steps=20, transforms=())
    expected = learner.fit(MODEL, IMAGES, LABELS, key=KEY, progress=False).patch
    for mask_value in MASK_VALUES:
        problem = make_masked_model(mask_value), IMAGES, UNMASKED[LABELS]
        actual = learner.fit(*problem, key=KEY, progress=False).patch
        np.testing.assert_allclose(actual, expected, atol=1e-3)
