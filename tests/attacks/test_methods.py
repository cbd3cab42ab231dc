"""What is particular to each method, against an independent calculation or the paper's claims."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

import advjax
from advjax import attacks
from advjax.attacks.gradient.jsma import best_pair
from advjax.engine import Oracle
from tests.problems import CLASSES, KEY, conv_problem, convolutional_in_numpy, with_params

MODEL, IMAGES, LABELS = conv_problem()


def states(attack, model=MODEL, image=IMAGES[0], label=LABELS[0], target=None):
    """The attack's states on one image, step by step."""
    targets = None if target is None else np.array([target])
    loop, batch = attack.bind(model, image[None], np.array([label]), KEY, targets, None)
    job = jax.tree.map(lambda field: field[0], loop.open(batch))

    @jax.jit
    def step(job):
        oracle = Oracle(loop, job)
        state = attack.moves()[0](job.state, oracle)
        return job._replace(state=state, ledger=oracle.ledger, step=job.step + 1)

    job = job._replace(state=jax.tree.map(jnp.asarray, attack.init(Oracle(loop, job))))
    while True:
        yield job.state
        job = step(job)


def gradient(point, label=LABELS[0]):
    return np.asarray(jax.grad(lambda x: advjax.losses.log_odds(MODEL(x[None]), label)[0])(point))


def test_lbfgs_reaches_scipys_minimum_with_the_box_binding():
    smooth = with_params(MODEL, conv=MODEL.params["conv"] / 10)
    image, target, const = IMAGES[0], (LABELS[0] + 1) % CLASSES, 3.0

    @jax.jit
    @jax.value_and_grad
    def objective(x):
        loss = advjax.losses.cross_entropy(smooth(x.reshape(1, *image.shape)), target)[0]
        return jnp.square(x - image.ravel()).sum() + const * loss

    expected = optimize.minimize(
        lambda x: jax.tree.map(np.float64, objective(x)),
        image.ravel(),
        jac=True,
        method="L-BFGS-B",
        bounds=[(0, 1)] * image.size,
    )
    run = states(attacks.LBFGS(initial_const=const), smooth, target=target)
    found = next(state for state in run if state.search.rounds == 1).point.ravel()
    assert objective(found)[0] == pytest.approx(expected.fun, rel=2e-3)
    assert np.isin(expected.x, (0, 1)).sum() > 5
    assert np.mean(np.isin(found, (0, 1)) == np.isin(expected.x, (0, 1))) > 0.95


def test_mifgsm_follows_its_formula_and_is_bim_without_momentum():
    point, velocity = IMAGES[0], 0
    for state in itertools.islice(states(attacks.MIFGSM(eps=0.1, steps=4, decay=0.8)), 5):
        np.testing.assert_allclose(state.point, point, atol=1e-6)
        velocity = 0.8 * velocity + gradient(point) / np.abs(gradient(point)).sum()
        point = np.clip(point + 0.025 * np.sign(velocity), 0, 1).astype(np.float32)
    settings = {"eps": 0.1, "steps": 4, "step_size": 0.04}
    pair = attacks.MIFGSM(decay=0, **settings), attacks.BIM(**settings)
    np.testing.assert_array_equal(*(attack.perturb(MODEL, IMAGES, LABELS) for attack in pair))


def test_apgd_follows_the_papers_steps_and_halves_only_at_checkpoints():
    run = list(itertools.islice(states(attacks.APGD(eps=0.05)), 101))

    def project(x):
        return np.clip(np.clip(x, IMAGES[0] - 0.05, IMAGES[0] + 0.05), 0, 1)

    for k in range(1, 10):
        before, here = run[k - 1].point, run[k].point
        aim = project(here + 0.1 * np.sign(gradient(here)))
        expected = project(here + 0.75 * (aim - here) + 0.25 * (here - before))
        np.testing.assert_allclose(run[k + 1].point, expected, atol=1e-6)
    ratios = {k: float(run[k + 1].stride / run[k].stride) for k in range(100)}
    halved = {k for k, ratio in ratios.items() if ratio != 1}
    assert 22 in halved <= {22, 41, 57, 70, 80, 87, 93, 99}
    assert set(ratios.values()) == {0.5, 1}


@given(seed=st.integers(0, 2**31))
def test_jsma_picks_the_pair_that_a_full_table_would(seed):
    rng = np.random.default_rng(seed)
    a, allowed = rng.normal(size=300).astype(np.float32), rng.random(300) < 0.8
    b = (a + rng.normal(size=300)).astype(np.float32) / np.float32(2**0.5)
    sum_a, sum_b = a[:, None] + a, b[:, None] + b
    table = np.triu(sum_a * sum_b * (sum_a > 0) * (sum_b > 0) * allowed * allowed[:, None], 1)
    pair, found = jax.jit(best_pair, static_argnums=3)(a, b, allowed, 64)
    assert found
    assert sorted(pair) == list(np.unravel_index(table.argmax(), table.shape))


@pytest.mark.parametrize("theta", [1, -0.5])
def test_jsma_moves_values_one_way_and_stops_at_gamma(theta):
    stubborn = with_params(MODEL, bias=np.array([99, 0, 0, 0]))
    changes = attacks.JSMA(theta=theta, gamma=0.1).perturb(stubborn, IMAGES, 0 * LABELS) - IMAGES
    assert (changes * theta >= 0).all()
    assert np.abs(changes).max() <= abs(theta) + 1e-6
    assert (changes != 0).sum(axis=(1, 2, 3)).max() == 14


def test_one_pixel_changes_whole_pixels_and_beats_every_corner_colour_of_one():
    result = attacks.OnePixel(steps=20)(MODEL, IMAGES, LABELS, key=KEY)
    assert (result.images != IMAGES).any(axis=-1).sum(axis=(1, 2)).max() == 1
    breakable = np.zeros(len(IMAGES), bool)
    for row, column, *colour in np.ndindex(6, 8, 2, 2, 2):
        painted = IMAGES.copy()
        painted[:, row, column] = colour
        breakable |= convolutional_in_numpy(MODEL.params, painted).argmax(1) != LABELS
    assert result.success.sum() >= breakable.sum() - 1 > 2


def test_pointwise_leaves_no_value_that_could_be_restored():
    result = attacks.Pointwise(restarts=1)(MODEL, IMAGES, LABELS, key=KEY)
    for found, image, label in zip(np.asarray(result.images), IMAGES, LABELS, strict=True):
        restored = np.where(np.eye(image.size, dtype=bool).reshape(-1, *image.shape), image, found)
        assert (MODEL(restored).argmax(1) == label)[(found != image).ravel()].all()


def test_squares_reach_every_row_and_column_of_an_oblong_image():
    image = np.full((5, 9, 1), 0.5, np.float32)
    model = advjax.Classifier.from_fn(
        lambda w, x: jnp.stack([x.sum((1, 2, 3)) * 0 + w, x.sum((1, 2, 3))], 1), 99.0
    )
    found = attacks.Square(eps=0.1, steps=500).perturb(model, image[None], np.array([0]), key=KEY)
    np.testing.assert_allclose(found, 0.6)


def test_zoo_works_on_a_coarse_grid_and_then_probes_where_the_change_is():
    image = np.full((32, 48, 1), 0.5, np.float32)
    model = advjax.Classifier.from_fn(
        lambda w, x: jnp.stack([x[:, 0, 0, 0] * 0 + w, x[:, :8, :12].sum((1, 2, 3))], 1), 999.0
    )
    attack = attacks.ZOO(grid=8, refine_at=[10], coordinates=16, initial_const=1.0)
    run = list(itertools.islice(states(attack, model, image, 0), 21))
    coarse = np.asarray(run[10].point - image)[..., 0]
    bases = [jax.image.resize(np.eye(8), (side, 8), "linear") for side in (32, 48)]
    nodes = np.linalg.pinv(bases[0]) @ coarse @ np.linalg.pinv(bases[1]).T
    np.testing.assert_allclose(bases[0] @ nodes @ bases[1].T, coarse, atol=1e-4)
    assert coarse.max() > 0.01
    draws = np.asarray(run[20].adam.count)
    assert draws.sum() == 160
    assert draws[:4, :4].mean() > 4 * draws[8:, 8:].mean()


def test_abort_early_saves_passes_for_little_distance():
    quick, full = (attacks.DDN(abort_early=flag)(MODEL, IMAGES, LABELS) for flag in (True, False))
    assert (full.backward_passes == 1000).all()
    assert quick.backward_passes.mean() < 600
    assert np.median(quick.distance / full.distance) < 1.01


@pytest.mark.parametrize("attack", [attacks.SigmaZero(), attacks.FMN(norm="l0")])
def test_no_step_is_skipped_in_l0_where_a_stall_says_little(attack):
    result = attack.replace(steps=100)(*advjax.models.toy_problem())
    assert result.broken.all()
    assert (result.backward_passes == 100).all()


def test_a_label_attack_fails_alone_without_a_start_and_takes_given_ones():
    model, images, labels = advjax.models.toy_problem()
    attack = attacks.Boundary(steps=20, tries=0, starts=(255 * images[:1]).astype(np.uint8))
    assert attack(model, images, labels, key=KEY).success.tolist() == [False, True, True, False]
    with pytest.raises(advjax.InputError, match="starts have shape"):
        attack(MODEL, IMAGES, LABELS, key=KEY)


@pytest.mark.slow
def test_a_budget_sets_the_length_of_a_query_attack():
    problem = advjax.models.toy_problem()
    assert (attacks.Square(eps=1e-3, queries=6000)(*problem, key=KEY).forward_passes == 5999).all()
    assert attacks.ZOO(queries=3000)(*problem, key=KEY).success.all()


@pytest.mark.slow
def test_a_label_attack_gets_close_on_a_random_model_and_in_eight_bits():
    images = np.round(255 * IMAGES[:6]).astype(np.uint8)
    attack, labels = attacks.Boundary(steps=1000), advjax.predict(MODEL, images)
    noisy = advjax.eot(MODEL, advjax.transforms.Noise(std=0.01), draws=5)
    assert attack(noisy, images, labels, key=KEY).distance.mean() < 1
    assert attack.replace(quantize=True)(MODEL, images, labels, key=KEY).distance.max() < 0.6
