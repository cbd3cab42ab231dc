"""On an affine model, the best that an attack can do has a closed form."""

import jax
import numpy as np
import pytest
from scipy import optimize

import advjax
from advjax import Classifier, attacks
from tests.problems import KEY, affine, boundary_distances, linear_problem, size, with_params


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_fgsm_is_optimal_on_two_classes(norm):
    model, images, labels = linear_problem(classes=2)
    normal = np.asarray(model.params["w"] @ np.array([-1, 1])).reshape(images.shape[1:])
    unit = np.sign(normal) if norm == "linf" else normal / np.linalg.norm(normal)
    expected = images + 0.1 * np.where(labels == 0, 1, -1)[:, None, None, None] * unit
    found = attacks.FGSM(norm=norm, eps=0.1).perturb(model, images, labels)
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_pgd_breaks_exactly_the_images_within_reach(norm):
    model, images, labels = linear_problem(classes=2, count=32)
    exact = boundary_distances(model, images, labels, norm).min(axis=1)
    eps = np.sort(exact)[7:9].mean()  # In L1, small enough that one value can take it all.
    clear = np.abs(exact / eps - 1) > 0.02
    result = attacks.PGD(norm=norm, eps=eps, steps=100)(model, images, labels, key=KEY)
    np.testing.assert_array_equal(result.success[clear], (exact < eps)[clear])
    assert clear.sum() >= 28


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("classes", [2, 10])
def test_deepfool_takes_one_step_to_the_nearest_boundary(norm, classes):
    model, images, labels = linear_problem(classes)
    exact = boundary_distances(model, images, labels, norm).min(axis=1)
    result = attacks.DeepFool(norm=norm, steps=1)(model, images, labels)
    np.testing.assert_allclose(result.distance, 1.02 * (exact + 1e-4), rtol=1e-3)
    assert (result.backward_passes == classes - 1).all()


@pytest.mark.slow
def test_deepfool_is_the_same_on_declared_probabilities():
    model, images, labels = linear_problem()
    softmax = Classifier.from_fn(
        lambda params, x: jax.nn.softmax(affine(params, x)), model.params, outputs="probabilities"
    )
    found = [attacks.DeepFool()(m, images, labels).distance for m in (model, softmax)]
    np.testing.assert_allclose(*found, rtol=1e-2)


@pytest.mark.parametrize("confidence", [0, 2])
def test_carlini_wagner_finds_the_exact_distance(confidence):
    model, images, labels = linear_problem(classes=2)
    slope = np.linalg.norm(model.params["w"] @ np.array([-1, 1]))
    exact = boundary_distances(model, images, labels, "l2").min(axis=1) + confidence / slope
    result = attacks.CarliniWagner(confidence=confidence)(model, images, labels)
    assert (result.distance >= exact * (1 - 1e-4)).all()
    np.testing.assert_allclose(result.distance, exact, rtol=0.02)
    assert (advjax.losses.margin(model(result.images), labels) < -confidence).all()


@pytest.mark.slow
def test_carlini_wagner_aborts_each_image_on_its_own():
    problem = linear_problem()
    attack = attacks.CarliniWagner(steps=200, search_steps=3, initial_const=0.1)
    assert (attack.replace(abort_early=False)(*problem).backward_passes == 600).all()
    passes = attack(*problem).backward_passes
    assert passes.max() < 600
    assert len(np.unique(passes)) > 1


@pytest.mark.slow
def test_pgd_bim_and_fgsm_are_one_family():
    problem = linear_problem()
    bim = attacks.BIM(eps=0.05, steps=5).perturb(*problem)
    pgd = attacks.PGD(eps=0.05, steps=5, random_start=False).perturb(*problem)
    np.testing.assert_array_equal(bim, pgd)
    one_step = attacks.BIM(eps=0.05, steps=1, step_size=0.05).perturb(*problem)
    np.testing.assert_array_equal(one_step, attacks.FGSM(eps=0.05).perturb(*problem))


def test_a_step_longer_than_the_radius_is_projected():
    model, images, labels = linear_problem()
    found = attacks.BIM(eps=0.05, steps=1, step_size=3).perturb(model, images, labels)
    np.testing.assert_allclose(size(found - images, "linf"), 0.05, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_a_tiny_loss_changes_nothing(norm):
    model, images, labels = linear_problem()
    faint = with_params(model, **jax.tree.map(lambda leaf: leaf * 1e-25, model.params))
    attack = attacks.PGD(norm=norm, eps=0.2, steps=5, loss="margin")
    found = [attack.perturb(m, images, labels, key=KEY) for m in (model, faint)]
    np.testing.assert_allclose(*found, atol=1e-5)


def test_the_kl_loss_moves_the_prediction_away():
    model, images, labels = linear_problem()
    found = attacks.PGD(eps=0.05, steps=10, loss="kl").perturb(model, images, labels, key=KEY)
    assert advjax.losses.kl(model(found), model(images)).min() > 1
    with pytest.raises(advjax.InputError, match="random start"):
        attacks.BIM(eps=0.05, loss="kl")


CLOSEST = [
    attacks.DDN(),
    attacks.FMN(norm="l1"),
    attacks.FAB(norm="linf", steps=30),
    attacks.HopSkipJump(),
    *(
        pytest.param(attack, marks=pytest.mark.slow)
        for attack in [
            attacks.FMN(norm="linf"),
            attacks.FMN(norm="l2"),
            attacks.FAB(norm="l2", steps=30),
            attacks.FAB(norm="l1", steps=30),
            attacks.LBFGS(search_steps=16),
            attacks.CarliniWagner(norm="linf"),
            attacks.HopSkipJump(norm="linf"),
            attacks.Boundary(),
        ]
    ),
    pytest.param(
        attacks.ZOO(steps=300, learning_rate=0.001), marks=[pytest.mark.heavy, pytest.mark.slow]
    ),
]


@pytest.mark.parametrize("attack", CLOSEST, ids=lambda a: f"{type(a).__name__}-{a.norm}")
def test_minimum_norm_attacks_find_the_exact_distance(attack):
    model, images, labels = linear_problem(classes=2, count=4)
    exact = boundary_distances(model, images, labels, attack.norm).min(axis=1)
    if attack.norm == "l1":  # The steepest value alone may run out of room.
        exact = [
            cheapest_l1(model, image, label) for image, label in zip(images, labels, strict=True)
        ]
    result = attack(model, images, labels, key=KEY)
    assert (result.distance >= np.array(exact) * (1 - 1e-4)).all()
    # Carlini–Wagner's τ moves a tenth at a time.
    coarse = attack.access != "gradients" or isinstance(attack, attacks.CarliniWagner)
    np.testing.assert_allclose(result.distance, exact, rtol=0.1 if coarse else 0.02)


def gains(model, image, label):
    """The margin, and what each value takes off it per unit of change and in all."""
    normal = np.float64(model.params["w"][:, 1 - label] - model.params["w"][:, label])
    room = np.where(normal > 0, 1 - image.ravel(), image.ravel())
    return float(advjax.losses.margin(model(image[None]), label)[0]), np.abs(normal), room


def cheapest_l1(model, image, label):
    margin, pull, room = gains(model, image, label)
    return optimize.linprog(
        np.ones_like(pull), [-pull], [-margin], bounds=np.c_[0 * room, room]
    ).fun


@pytest.mark.slow
@pytest.mark.parametrize(
    "attack", [attacks.SigmaZero(), attacks.FMN(norm="l0"), attacks.CarliniWagner(norm="l0")]
)
def test_sparse_attacks_come_within_one_value_of_the_fewest(attack):
    model, images, labels = linear_problem(classes=2)
    model = with_params(model, b=model.params["b"] + np.array([10, 0]))
    fewest = [
        1 + np.searchsorted(np.sort(pull * room)[::-1].cumsum(), margin)
        for margin, pull, room in (gains(model, image, 0) for image in images)
    ]
    assert min(fewest) > 3
    assert set(np.asarray(attack(model, images, 0 * labels).distance) - fewest) <= {0, 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    "attack",
    [
        attacks.APGD(eps=1),
        attacks.Square(eps=1),
        attacks.APGD(norm="l2", eps=1, loss="margin", target_classes=9),
    ],
)
def test_apgd_and_square_break_exactly_the_images_within_reach(attack):
    model, images, labels = linear_problem(classes=10 if attack.norm == "l2" else 2, count=32)
    exact = boundary_distances(model, images, labels, attack.norm).min(axis=1)
    eps = np.sort(exact)[15:17].mean()
    clear = np.abs(exact / eps - 1) > 0.02
    result = attack.replace(eps=eps)(model, images, labels, key=KEY)
    np.testing.assert_array_equal(result.success[clear], (exact < eps)[clear])
    assert clear.sum() >= 28


@pytest.mark.slow
def test_apgd_t_makes_one_run_for_each_wrong_class_there_is():
    attack = attacks.APGD(eps=1e-6, steps=5, loss="dlr", target_classes=9)
    assert (attack(*linear_problem(classes=4), key=KEY).backward_passes == 3 * 5).all()


@pytest.mark.slow
def test_autoattack_passes_only_the_survivors_on():
    model, images, labels = linear_problem(count=16)
    exact = boundary_distances(model, images, labels, "l2").min(axis=1)
    eps = float(np.median(exact))
    attack = attacks.AutoAttack(norm="l2", eps=eps, steps=20, square_steps=50)
    result = advjax.run(attack, model, images, labels, key=KEY, progress=False)
    np.testing.assert_array_equal(result.success, exact <= eps)
    # One untargeted run, and two for each of the three other classes.
    np.testing.assert_array_equal(result.backward_passes[exact > eps], 7 * 20)
    assert np.median(result.backward_passes[exact <= eps]) <= 20


@pytest.mark.slow
def test_autoattack_rand_averages_the_noise_away():
    model, images, labels = linear_problem(count=16)
    exact = boundary_distances(model, images, labels, "linf").min(axis=1)
    noisy = advjax.eot(model, advjax.transforms.Noise(std=0.01))
    attack = attacks.AutoAttack(eps=1.2 * exact.max(), version="rand", steps=10)
    result = advjax.run(attack, noisy, images, labels, key=KEY, progress=False)
    fresh = jax.vmap(lambda key: noisy(result.images, key=key))(jax.random.split(KEY, 200))
    assert (fresh.argmax(axis=-1) != labels).mean(axis=0)[result.broken].min() > 0.25
    assert result.success.all()
    assert (result.backward_passes % 20 == 0).all()
