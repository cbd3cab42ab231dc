"""With `published=True`, every iterate is that of an independent NumPy implementation."""

import functools

import jax
import numpy as np
import pytest

from advjax import Classifier, attacks
from advjax.engine import Oracle
from tests.attacks import numpy_reference as reference
from tests.attacks.iterates import (
    APGD_STEPS,
    CLASS_COUNT,
    LABEL,
    RADII,
    SEEDS,
    draw_noise,
    make_problem,
    measure_differences,
    record_runs,
)
from tests.problems import KEY, ORDERS


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def iterate_apgd_runs(attack):
    """Each run's index and iterates, the image, and the function that gives loss and gradient."""
    for seed in SEEDS:
        params, image = make_problem(seed, margin=5, linear_scale=0.05)
        for run_index, points in enumerate(record_runs(attack, params, image)):
            target = 1 + run_index // attack.restarts if attack.target_classes else None
            evaluate_point = functools.partial(
                reference.compute_loss_and_gradient,
                params,
                loss_name=attack.loss,
                label=LABEL,
                target=target,
            )
            yield run_index, points, image.ravel(), evaluate_point


def compute_random_start(image, norm, radius, run_index):
    noise = draw_noise(norm, run_index).ravel()
    return np.clip(image + radius * noise / np.linalg.norm(noise, ORDERS[norm]), 0, 1)


@pytest.mark.parametrize(
    ("norm", "loss", "target_classes"),
    [
        ("linf", "ce", 0),
        mark_slow("l2", "dlr", 2),
        mark_slow("linf", "dlr", 0),
        mark_slow("linf", "dlr", 2),
        mark_slow("l2", "ce", 0),
        mark_slow("l2", "dlr", 0),
    ],
)
def test_apgd_matches_the_reference_in_linf_and_l2(norm, loss, target_classes):
    eps, steps = RADII[norm], APGD_STEPS[norm]
    settings = {"loss": loss, "target_classes": target_classes, "restarts": 2}
    attack = attacks.APGD(norm=norm, eps=eps, steps=steps, published=True, **settings)
    halving_counts = []
    for run_index, points, image, evaluate_point in iterate_apgd_runs(attack):
        successors, halvings = reference.predict_dense_apgd(
            points, image, evaluate_point, norm, eps
        )
        start = compute_random_start(image, norm, eps, run_index)
        assert len(points) == steps + 1
        assert measure_differences(points, [start, *successors], norm).max() < 2e-5
        halving_counts.append(len(halvings))
    assert max(halving_counts) >= 3
    assert norm == "linf" or min(halving_counts) < max(halving_counts)


@pytest.mark.parametrize(
    ("loss", "target_classes", "steps", "multi_eps"),
    [
        ("ce", 0, 100, True),
        mark_slow("dlr", 0, 50, False),
        mark_slow("dlr", 2, 100, True),
        mark_slow("dlr", 0, 170, True),
        mark_slow("ce", 0, 4, True),
    ],
)
def test_apgd_matches_the_reference_in_l1(loss, target_classes, steps, multi_eps):
    eps = RADII["l1"]
    settings = {"loss": loss, "target_classes": target_classes, "multi_eps": multi_eps}
    attack = attacks.APGD(norm="l1", eps=eps, steps=steps, published=True, **settings)
    for run_index, points, image, evaluate_point in iterate_apgd_runs(attack):
        problem = points, image, evaluate_point, eps
        if multi_eps:
            successors = reference.predict_multi_eps_apgd(*problem, steps)
        else:
            successors, _ = reference.predict_sparse_apgd(*problem, warm_start=False)
        noisy_image = image + draw_noise("l1", run_index).ravel()
        start = reference.project_point(noisy_image, image, "l1", 3 * eps if multi_eps else eps)
        assert len(points) == steps + (3 if multi_eps else 1)
        np.testing.assert_allclose(points, [start, *successors], atol=2e-5)


@pytest.mark.parametrize(
    ("norm", "target_classes"),
    [
        ("linf", 2),
        mark_slow("l1", 0),
        *(mark_slow(*case) for case in [("linf", 0), ("l2", 0), ("l2", 2), ("l1", 2)]),
    ],
)
def test_fab_matches_the_reference(norm, target_classes):
    eps, backward_step_count = RADII[norm] / 20, 0
    settings = {"target_classes": target_classes, "restarts": 2, "good_enough": eps}
    attack = attacks.FAB(norm=norm, steps=20, candidates=2, published=True, **settings)
    for seed in SEEDS:
        params, image = make_problem(seed, margin=1)
        runs, image = record_runs(attack, params, image), image.ravel()
        for run_index, inputs in enumerate(runs):
            rivals = [1 + run_index // 2] if target_classes else np.arange(1, CLASS_COUNT)
            expected = [compute_random_start(image, norm, run_index % 2 * eps / 2, run_index)]
            for point in inputs[:-1:2]:
                expected += reference.predict_fab_step(params, point, image, norm, LABEL, rivals)
            assert len(inputs) == 41
            assert measure_differences(inputs, expected, norm).max() < 5e-4
            backward_step_count += (inputs[1::2] != inputs[2::2]).any(axis=1).sum()
    assert backward_step_count > 10


@pytest.mark.parametrize(("loss", "expected_increases"), [("ce", 1), ("dlr", 0)])
def test_apgd_compares_the_first_loss_with_zero(loss, expected_increases):
    """Cross-entropy is positive and DLR of a correct prediction negative, whatever the step did."""
    params, image = make_problem(0, margin=5)
    model = Classifier.from_fn(lambda bias, x: bias + 0 * x[:, 0, 0, :1], params["b"])
    attack = attacks.APGD(eps=0.05, loss=loss, published=True)
    loop, batch = attack.bind(model, image[None], np.array([LABEL]), KEY, None, None)

    @jax.jit
    def count_increases(job):
        state = attack.step(attack.init(Oracle(loop, job)), Oracle(loop, job))
        return attack.step(state, Oracle(loop, job._replace(step=job.step + 1))).control.rises

    job = jax.tree.map(lambda field: field[0], loop.open(batch))
    assert count_increases(job) == expected_increases


def test_square_takes_every_step_and_excludes_the_last_row_and_column():
    params, image = make_problem(0, margin=5)
    attack = attacks.Square(eps=0.05, steps=200, rescale=False, published=True)
    (points,) = record_runs(attack, params, image)
    assert len(points) == 1 + 200 + 1  # The start, the proposals and the engine's last pass.
    changed = (points != points[0]).reshape(-1, *image.shape).any(axis=(0, 3))
    np.testing.assert_array_equal(changed, np.indices(changed.shape).max(axis=0) < 10)


@pytest.mark.parametrize("norm", RADII)
def test_autoattack_has_the_published_members(norm):
    def describe_members(version):
        members = attacks.AutoAttack(norm=norm, eps=0.1, version=version).members()
        assert all(member.published for member in members)
        names = ("loss", "steps", "restarts", "target_classes", "multi_eps", "rescale")
        return [[vars(each)[name] for name in names if name in vars(each)] for each in members]

    assert describe_members("standard") == [
        ["ce", 100, 5 if norm == "l1" else 1, 0, True],
        ["dlr", 100, 1, 5 if norm == "l1" else 9, True],
        [100, 1, 9],
        [5000, 1, False],
    ]
    assert describe_members("rand") == [["ce", 100, 1, 0, False], ["dlr", 100, 1, 0, False]]
