"""What every attack promises. A new attack joins by adding itself to `CATALOGUE`."""

import contextlib
import io

import chex
import jax
import numpy as np
import pytest
from PIL import Image

import advjax
from advjax import attacks
from tests.problems import CLASSES, KEY, conv_problem, convolutional_in_numpy, size, with_params

MODEL, IMAGES, LABELS = conv_problem()
# Each is strong enough to break the small model, and to reach any target on it.
CATALOGUE = {
    "fgsm": attacks.FGSM(eps=0.25),
    "bim-l2": attacks.BIM(norm="l2", eps=3.0, steps=12),
    "pgd-linf": attacks.PGD(eps=0.25, steps=12, restarts=2),
    "pgd-l2": attacks.PGD(norm="l2", eps=3.0, steps=12, loss="dlr"),
    "pgd-l1": attacks.PGD(norm="l1", eps=20.0, steps=30, loss="margin"),
    "cw": attacks.CarliniWagner(steps=100, search_steps=5, initial_const=0.1),
    "deepfool-l2": attacks.DeepFool(),
    "deepfool-linf": attacks.DeepFool(norm="linf"),
    "mifgsm": attacks.MIFGSM(eps=0.25),
    "apgd-linf": attacks.APGD(eps=0.25, steps=20, loss="dlr"),
    "apgd-l2": attacks.APGD(norm="l2", eps=3.0, steps=20),
    "apgd-l1": attacks.APGD(norm="l1", eps=20.0, steps=30),
    "lbfgs": attacks.LBFGS(steps=30),
    "cw-linf": attacks.CarliniWagner(norm="linf", steps=50, initial_const=0.01),
    "cw-l0": attacks.CarliniWagner(norm="l0", steps=100, initial_const=0.1),
    "jsma": attacks.JSMA(gamma=0.6),
    "ddn": attacks.DDN(steps=150),
    "fmn-linf": attacks.FMN(norm="linf", steps=100),
    "fmn-l0": attacks.FMN(norm="l0", steps=100),
    "fab-l1": attacks.FAB(norm="l1", steps=15, target_classes=2, restarts=2),
    "sigma-zero": attacks.SigmaZero(steps=100),
    "zoo": attacks.ZOO(steps=40, search_steps=3, initial_const=1.0, coordinates=24),
    "one-pixel": attacks.OnePixel(pixels=8, population=40, steps=30),
    "square-linf": attacks.Square(eps=0.25, steps=400),
    "square-l2": attacks.Square(norm="l2", eps=3.0, steps=400),
    "square-l1": attacks.Square(norm="l1", eps=20.0, steps=400),
    "boundary": attacks.Boundary(steps=300),
    "hopskipjump-l2": attacks.HopSkipJump(steps=3, probes=40),
    "hopskipjump-linf": attacks.HopSkipJump(norm="linf", steps=3, probes=40, starts=IMAGES),
    "pointwise": attacks.Pointwise(restarts=2),
    "autoattack": attacks.AutoAttack(eps=0.25, steps=12, square_steps=20),
    "transfer": attacks.Transfer(source=MODEL, attack=attacks.PGD(eps=0.25, steps=12)),
}
FURTHER_NORMS = {
    "apgd-l2",
    "apgd-l1",
    "cw-linf",
    "fmn-linf",
    "square-l2",
    "square-l1",
    "hopskipjump-l2",
}
FIRST_NORMS = CATALOGUE.keys() - FURTHER_NORMS
LEARNERS = {"Patch", "Substitute"}  # What they learn is tested in files of their own.


def each(condition=lambda attack: True, leave_out=(), quick=FIRST_NORMS):
    chosen = {
        name: attack
        for name, attack in CATALOGUE.items()
        if condition(attack) and name not in leave_out
    }
    # A group keeps an attack's tests in one process, where they share its compiled code.
    cases = [
        pytest.param(
            a, id=n, marks=[pytest.mark.xdist_group(n)] + [pytest.mark.slow] * (n not in quick)
        )
        for n, a in chosen.items()
    ]
    return pytest.mark.parametrize("attack", cases)


every_attack, with_radius = each(), each(lambda attack: attack.eps is not None)
# These tests compile programs of their own, to check what a change of norm does not touch. They are
# mostly about the engine, so by default they take one attack of each kind.
KINDS = ("pgd-linf", "cw", "square-linf", "hopskipjump-linf", "transfer")
every_kind = each(leave_out=FURTHER_NORMS, quick=KINDS)
with_budget = each(lambda attack: "queries" in vars(attack), FURTHER_NORMS, KINDS)


def run(attack, model=MODEL, images=IMAGES, labels=LABELS, **options):
    options = {"key": KEY, "progress": False, "batch_size": 7} | options
    return advjax.run(attack, model, images, labels, **options)


def assert_same(attack, result, expected):
    np.testing.assert_array_equal(result.success, expected.success)
    # A line search branches on near ties, so rounding can send one image down another path.
    branches = isinstance(attack, attacks.LBFGS | attacks.HopSkipJump)
    np.testing.assert_allclose(result.distance, expected.distance, rtol=0.1 if branches else 2e-2)
    # Rounding can steer a long search a little; a wrong key or row would move it far more.
    apart = size(result.images - expected.images, "l2")
    assert np.median(apart) <= 1e-2 * np.median(size(expected.images - IMAGES, "l2"))


def test_the_catalogue_has_every_attack():
    assert {type(attack).__name__ for attack in CATALOGUE.values()} | LEARNERS == set(
        attacks.__all__
    )


@every_attack
def test_rescoring_reproduces_every_flag_and_distance(attack):
    result = run(attack)
    assert result.success.mean() > 0.9
    alone = np.concatenate([MODEL(image[None]).argmax(1) for image in result.images])
    np.testing.assert_array_equal(alone != LABELS, result.success)
    np.testing.assert_array_equal(MODEL(result.images).argmax(1) != LABELS, result.success)
    measured = np.where(result.success, size(result.images - IMAGES, attack.norm), np.inf)
    np.testing.assert_allclose(result.distance, measured, rtol=1e-5)
    assert result.images.min() >= 0
    assert result.images.max() <= 1


@with_radius
@pytest.mark.parametrize("share", [0.02, 0.1, 1])
def test_stays_within_the_radius(attack, share):
    eps = share * attack.eps
    attack = attack.replace(eps=eps)
    for images in (run(attack).images, attack.perturb(MODEL, IMAGES, LABELS, key=KEY)):
        assert size(images - IMAGES, attack.norm).max() <= eps * (1 + 1e-5) + 1e-6


@with_radius
def test_radius_zero_gives_the_input_and_the_clean_accuracy(attack):
    labels = np.where(np.arange(len(LABELS)) < 3, (LABELS + 1) % CLASSES, LABELS)
    result = run(attack.replace(eps=0), labels=labels)
    np.testing.assert_array_equal(result.images, IMAGES)
    np.testing.assert_array_equal(result.success, labels != LABELS)


@with_radius
@pytest.mark.parametrize("eps", [np.inf, np.nan, -0.1, None, "8/255"])
def test_a_meaningless_radius_is_refused(attack, eps):
    with pytest.raises(advjax.InputError, match="eps"):
        attack.replace(eps=eps)


@every_attack
def test_a_constant_model_gives_clean_images_flagged_as_failures(attack):
    constant = with_params(MODEL, dense=0 * MODEL.params["dense"], bias=np.array([3, 0, 1, -1]))
    warns = pytest.warns(UserWarning, match="14 unbroken images.*untested")
    with warns if attack.access != "labels" else contextlib.nullcontext():
        result = run(attack, constant, labels=0 * LABELS)
    assert not result.success.any()
    assert np.isposinf(result.distance).all()
    np.testing.assert_array_equal(result.images, IMAGES)


@every_attack
def test_a_misclassified_image_is_free_and_disturbs_no_other(attack):
    labels = LABELS.copy()
    labels[2] = (labels[2] + 1) % CLASSES
    result, others = run(attack, labels=labels), labels == LABELS
    assert (result.success[2], result.distance[2], result.broken[2]) == (True, 0, False)
    assert (result.forward_passes[2], result.backward_passes[2]) == (1, 0)
    np.testing.assert_array_equal(result.images[2], IMAGES[2])
    np.testing.assert_allclose(result.images[others], run(attack).images[others], atol=1e-5)


@every_kind
def test_the_batch_does_not_matter(attack):
    expected = run(attack)
    assert_same(attack, run(attack, batch_size=1), expected)
    order = np.arange(len(IMAGES))[::-1]
    backwards = run(attack, images=IMAGES[order], labels=LABELS[order], indices=order)
    assert_same(attack, jax.tree.map(lambda array: array[order], backwards), expected)


@every_kind
def test_the_jitted_call_equals_run_and_compiles_once(attack):
    @jax.jit
    @chex.assert_max_traces(n=1)
    def call(attack, model, key):
        return attack(model, IMAGES, LABELS, key=key)

    chex.clear_trace_counter()
    assert_same(attack, call(attack, MODEL, KEY), run(attack))
    retuned = jax.tree.map(lambda setting: setting / 2, attack)
    call(retuned, with_params(MODEL, scale=2), jax.random.key(1))


@every_attack
def test_is_repeatable_and_changes_no_input(attack):
    before = jax.tree.map(np.array, (MODEL.params, IMAGES, LABELS))
    chex.assert_trees_all_equal(run(attack), run(attack))
    chex.assert_trees_all_equal(before, jax.tree.map(np.asarray, (MODEL.params, IMAGES, LABELS)))


@every_attack
def test_shifting_the_logits_changes_nothing(attack):
    shifted = run(attack, with_params(MODEL, bias=MODEL.params["bias"] - 100))
    np.testing.assert_array_equal(shifted.success, run(attack).success)
    np.testing.assert_allclose(np.median(shifted.distance), np.median(run(attack).distance), 0.03)


@every_attack
def test_saturated_logits_do_not_make_the_model_look_robust(attack):
    assert run(attack, with_params(MODEL, scale=1000)).success.mean() > 0.9


@every_kind
def test_the_goal_is_explicit(attack):
    if not attack.can_target:
        with pytest.raises(advjax.InputError, match="no targeted form"):
            run(attack, targets=(LABELS + 1) % CLASSES)
        return
    for shift in range(1, CLASSES):
        targets = (LABELS + shift) % CLASSES
        result = run(attack, targets=targets)
        np.testing.assert_array_equal(MODEL(result.images).argmax(1) == targets, result.success)
        assert result.success.mean() > (0.5 if attack.steps == 1 else 0.9)


@every_kind
def test_perturb_attacks_every_image_and_raises_the_loss(attack):
    labels = np.where(np.arange(len(LABELS)) < 3, (LABELS + 1) % CLASSES, LABELS)
    hardest = attack.perturb(MODEL, IMAGES, labels, key=KEY)
    before, after = (advjax.losses.margin(MODEL(x), labels) for x in (IMAGES, hardest))
    assert (after <= before).all()
    assert (after < 0).mean() > 0.9
    assert hardest.min() >= 0
    assert hardest.max() <= 1


@every_attack
def test_passes_are_bounded_and_each_backward_pass_has_its_forward(attack):
    result = run(attack)
    each_step = 2 if isinstance(attack, attacks.FAB) else attack.width + (attack.width > 1)
    most = 2 + attack.runs(CLASSES) * (each_step * attack.max_steps + each_step + 1)
    assert 2 <= result.forward_passes.min() <= int(result.forward_passes.max()) <= most
    assert ((result.backward_passes >= 1) == (attack.access == "gradients")).all()


@every_kind
def test_quantised_successes_survive_a_png_file(attack):
    def saved(image):
        Image.fromarray(np.round(255 * image).astype(np.uint8)).save(file := io.BytesIO(), "png")
        return np.asarray(Image.open(file))

    clean = np.stack([saved(image) for image in IMAGES])
    result = run(attack.replace(quantize=True), images=clean.astype(np.float32) / 255)
    read = np.stack([saved(image) for image in result.images])
    assert result.success.mean() > 0.9
    np.testing.assert_array_equal(MODEL(read).argmax(1) != LABELS, result.success)
    distances = size((read.astype(int) - clean) / 255, attack.norm)
    np.testing.assert_allclose(distances[result.success], result.distance[result.success], 1e-4)
    assert distances.max() <= (attack.eps or np.inf) * (1 + 1e-5)
    with pytest.raises(advjax.InputError, match="8-bit"):
        run(attack.replace(quantize=True))


@with_budget
def test_queries_are_counted_exactly_within_the_budget_and_need_no_gradient(attack):
    seen = []

    def black_box(images):
        seen.append(np.prod(images.shape[:-3]))
        return convolutional_in_numpy(MODEL.params, images)

    def apply(_, images):
        logits = jax.ShapeDtypeStruct((len(images), CLASSES), np.float32)
        return jax.pure_callback(black_box, logits, images, vmap_method="expand_dims")

    weaker = {"eps": 0.01, "pixels": 1}
    attack = attack.replace(queries=61, **{k: v for k, v in weaker.items() if k in vars(attack)})
    loop, batch = attack.bind(advjax.Classifier.from_fn(apply), IMAGES, LABELS, KEY, None, None)
    seen.clear()
    result = jax.device_get(loop.replace(slots=1, widest=1).solve(batch))
    assert sum(seen) == result.forward_passes.sum()
    assert 60 <= result.forward_passes.max() <= 61
