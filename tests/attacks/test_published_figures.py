"""Figures that others published for the same weights and images."""

import jax
import numpy as np
import pytest

import advjax
from advjax import attacks
from tests.problems import KEY, needs_assets, published, reference_case

pytestmark = [needs_assets, pytest.mark.heavy]


def run(attack, name, count):
    return advjax.run(attack, *published(name, count), key=KEY, progress=False)


@pytest.mark.slow
def test_pgd_on_the_adversarially_trained_lenet():
    """advertorch: 93.2% with 40 steps of 0.01 and no random start."""
    attack = attacks.PGD(eps=0.3, steps=40, step_size=0.01, random_start=False)
    result = run(attack, "mnist_lenet5_adv", 10_000)
    assert 100 * np.mean(result.distance > 0) == pytest.approx(98.64, abs=0.02)
    assert 100 * np.mean(~result.success) == pytest.approx(93.2, abs=0.3)


@pytest.mark.parametrize(("eps", "accuracy"), [(2 / 255, 54.82), (1 / 255, 62.24)])
@pytest.mark.slow
def test_pgd_on_resnet2b(eps, accuracy):
    """alpha-beta-CROWN's PGD aims at each wrong class in turn; the nearest three are enough."""
    model, images, labels = published("cifar10_resnet2b", 10_000)
    ranking = np.argsort(-jax.jit(lambda x: model(x))(images), axis=1)
    (standing,) = np.nonzero(ranking[:, 0] == labels)
    assert len(standing) == 6925
    for rank in (1, 2, 3):
        problem, targets = (model, images[standing], labels[standing]), ranking[standing, rank]
        attack = attacks.PGD(eps=eps, steps=10, loss="margin")
        found = attack.perturb(*problem, targets=targets, key=KEY)
        standing = standing[advjax.predict(model, found) == labels[standing]]
    assert len(standing) / 100 == pytest.approx(accuracy, abs=0.3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "cifar10_resnet2b_l2",
        "cifar10_resnet2b_linf",
        "mnist_cnn_a_adv_l2",
        "mnist_cnn_a_adv_linf",
        "mnist_lenet5_adv_linf",
    ],
)
def test_autoattack_lands_within_a_point_of_the_original(name):
    problem, case = reference_case(name)
    attack = attacks.AutoAttack(norm=case["norm"], eps=case["eps"])
    # Where Square decides the figure, one key can move it by more than a point.
    results = [advjax.run(attack, *problem, key=jax.random.key(seed)) for seed in range(3)]
    survivors = np.mean([np.sum(~result.success) for result in results])
    assert abs(survivors - case["robust"]) <= 0.01 * len(case["indices"])


def median(result):
    return np.median(result.distance[result.distance > 0])


@pytest.mark.slow
def test_carlini_wagner_against_foolbox_and_adv_lib():
    """Both reach a median of 0.3429 with these settings."""
    attack = attacks.CarliniWagner(steps=200, search_steps=5, initial_const=0.1)
    plain = attack.replace(warm_start=False, abort_early=False)
    assert median(run(plain, "cifar10_resnet2b", 100)) == pytest.approx(0.3429, rel=2e-3)
    assert median(run(attack, "cifar10_resnet2b", 100)) <= 0.3429


def test_deepfool_against_foolbox_and_adv_lib():
    assert median(run(attacks.DeepFool(), "cifar10_resnet2b", 100)) == pytest.approx(0.3627, 2e-3)


@pytest.mark.parametrize(
    ("attack", "peers"),
    [
        (attacks.DDN(steps=300), 1.3675),
        (attacks.FMN(norm="l1", steps=300), 6.2653),
        (attacks.SigmaZero(steps=300), 7),
    ],
)
@pytest.mark.slow
def test_minimum_norm_attacks_against_foolbox_and_adv_lib(attack, peers):
    assert median(run(attack, "mnist_lenet5_clean", 64)) <= 1.02 * peers


@pytest.mark.slow
def test_a_substitute_with_800_queries_transfers_far_better_than_noise():
    victim, images, labels = published("mnist_lenet5_clean", 450)
    attack = attacks.Substitute(eps=0.3, queries=800).fit(
        victim, images[:150], key=KEY, progress=False
    )
    images, labels = images[150:], labels[150:]
    noise = 0.3 * np.random.default_rng(0).choice([-1, 1], images.shape)
    by_noise = np.mean(advjax.predict(victim, np.clip(images / 255 + noise, 0, 1)) != labels)
    assert attack.queries_used == 800
    assert attack.agreement(victim, images) > 0.75
    assert attack(victim, images, labels).success.mean() > by_noise + 0.4
