import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

import advjax
from advjax.core.norms import NORMS
from advjax.core.solvers import largest
from tests.problems import KEY, size

PROJECT = {name: jax.jit(norm.project) for name, norm in NORMS.items()}
every_norm = pytest.mark.parametrize("name", NORMS)


def draw(seed, values=6):
    rng = np.random.default_rng(seed)
    image = np.clip(rng.uniform(-0.2, 1.2, values), 0, 1).astype(np.float32)
    return image, (image + rng.normal(size=values) * rng.choice([0.1, 1, 5])).astype(np.float32)


def nearest_by_search(name, point, image, eps):
    """A generic solver's answer. L0 tries every set of values."""
    if name == "l0":
        masks = [np.array(mask, bool) for mask in np.ndindex(*[2] * image.size) if sum(mask) <= eps]
        options = [np.where(mask, point.clip(0, 1), image) for mask in masks]
        return min(options, key=lambda option: np.square(option - point).sum())
    wanted, sign = np.abs(point - image).astype(float), np.sign(point - image)
    room = np.where(sign > 0, 1 - image, image)
    slack = {
        "linf": lambda m: eps - m,
        "l2": lambda m: eps**2 - m @ m,
        "l1": lambda m: eps - m.sum(),
    }[name]
    found = optimize.minimize(
        lambda m: np.square(m - wanted).sum(),
        np.zeros(image.size),
        jac=lambda m: 2 * (m - wanted),
        bounds=[(0, limit) for limit in room],
        constraints={"type": "ineq", "fun": slack},
        tol=1e-12,
    )
    return image + sign * found.x


@every_norm
@given(seed=st.integers(0, 2**31), eps=st.floats(0.05, 3))
def test_projection_matches_a_generic_solver(name, seed, eps):
    image, point = draw(seed)
    expected = nearest_by_search(name, point, image, eps)
    np.testing.assert_allclose(PROJECT[name](point, image, eps), expected, atol=2e-4)


@every_norm
@given(seed=st.integers(0, 2**31), eps=st.sampled_from([0, 1e-6, 0.03, 1, 12, 1e6]))
def test_projection_of_a_large_image_is_feasible_and_idempotent(name, seed, eps):
    image, point = draw(seed, 3072)
    once = PROJECT[name](point, image, float(eps))
    assert 0 <= once.min() <= once.max() <= 1
    assert NORMS[name].distance(once, image) <= NORMS[name].allowance(eps, image.size)
    np.testing.assert_allclose(PROJECT[name](once, image, float(eps)), once, atol=1e-5)


@every_norm
def test_distance_matches_numpy(name):
    image, point = draw(0, 50)
    point[::3] = image[::3]
    assert NORMS[name].distance(point, image) == pytest.approx(size([point - image], name)[0])


@every_norm
@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_direction_has_unit_length_and_climbs(name, scale):
    gradient = np.random.default_rng(0).normal(size=300).astype(np.float32)
    direction = NORMS[name].direction(gradient * np.float32(scale), np.full(300, 0.5, np.float32))
    assert size([direction], name)[0] == pytest.approx(1, rel=1e-5)
    dual = {"linf": "l1", "l2": "l2"}.get(name, "linf")
    assert direction @ gradient == pytest.approx(
        size([gradient], dual)[0], rel=0.2 if name == "l1" else 1e-5
    )


@every_norm
def test_a_zero_gradient_gives_no_direction(name):
    assert not NORMS[name].direction(np.zeros(9, np.float32), np.full(9, 0.5, np.float32)).any()


@pytest.mark.parametrize("name", ["l1", "l0"])
def test_sparse_directions_skip_blocked_values(name):
    direction = NORMS[name].direction(np.float32([9, -8, 1]), np.float32([1, 0, 0.5]))
    assert direction.tolist() == [0, 0, 1]


@pytest.mark.parametrize("name", ["linf", "l2", "l1"])
def test_random_starts_fill_the_ball_uniformly(name):
    image = np.full(3, 0.5, np.float32)
    starts = jax.vmap(lambda k: NORMS[name].random_start(k, image, 0.25))(
        jax.random.split(KEY, 2000)
    )
    volumes = (size(starts - image, name) / 0.25) ** 3
    assert stats.kstest(volumes, "uniform").pvalue > 0.01
    np.testing.assert_allclose(starts.mean(axis=0), image, atol=0.01)


def test_an_l0_start_changes_that_many_values():
    image = np.full((4, 4, 3), 0.5, np.float32)
    assert (NORMS["l0"].random_start(KEY, image, 5) != image).sum() == 5


REACH = {name: jax.jit(norm.reach) for name, norm in NORMS.items()}


@pytest.mark.parametrize("name", ["linf", "l2", "l1"])
@given(seed=st.integers(0, 2**31), share=st.floats(-0.95, 0.95).filter(lambda s: abs(s) > 0.01))
def test_the_shortest_move_to_a_plane_matches_a_generic_solver(name, seed, share):
    point, slope = draw(seed, 8)
    room = np.where(slope * share > 0, 1 - point, point).astype(float)
    pull, ones = np.abs(slope).astype(float), np.ones(8)
    gain = abs(share) * pull @ room
    if name == "l2":
        plane = {"type": "eq", "fun": lambda m: pull @ m - gain}
        found = optimize.minimize(
            lambda m: m @ m, room / 2, bounds=np.c_[0 * room, room], constraints=plane, tol=1e-14
        )
        least = found.fun**0.5
    else:  # The last unknown is a bound on the others.
        cost = np.append(ones, 0) if name == "l1" else np.append(0 * ones, 1)
        limits = {
            "A_ub": np.c_[np.eye(8), -ones],
            "b_ub": 0 * ones,
            "bounds": [*np.c_[0 * room, room], (0, 1)],
        }
        least = optimize.linprog(cost, A_eq=[np.append(pull, 0)], b_eq=[gain], **limits).fun
    move = np.asarray(REACH[name](slope, point, np.sign(share) * gain))
    assert slope @ move == pytest.approx(np.sign(share) * gain, rel=1e-3, abs=1e-6)
    assert size([move], name)[0] == pytest.approx(least, rel=1e-3, abs=1e-5)
    assert -1e-6 <= (point + move).min() <= (point + move).max() <= 1 + 1e-6


@every_norm
def test_a_plane_out_of_reach_gives_the_nearest_corner(name):
    move = REACH[name](np.float32([2, -1, 0]), np.float32([0.5, 0.25, 0.5]), 9.0)
    assert move.tolist() == [0.5, -0.25, 0]


@given(
    values=st.lists(st.sampled_from([0, -1e-30, 0.5, -0.5, 1, 3e30]), min_size=9, max_size=9),
    count=st.integers(0, 10),
)
def test_the_largest_values_match_a_stable_sort(values, count):
    values = np.float32(values)
    expected = [i for i in np.argsort(-np.abs(values), stable=True)[:count] if values[i]]
    assert np.flatnonzero(jax.jit(largest)(values, count)).tolist() == sorted(expected)


@pytest.mark.parametrize(
    "build",
    [
        lambda eps: advjax.attacks.PGD(eps=eps),
        lambda eps: advjax.attacks.AutoAttack(eps=eps),
        lambda eps: advjax.certify.IBP(eps=eps),
        lambda eps: advjax.defenses.TRADES(eps=eps),
        lambda eps: advjax.evaluate(*advjax.models.toy_problem(), eps={"linf": [0.1, eps]}),
    ],
)
def test_an_linf_radius_above_one_suggests_dividing_by_255(build):
    with pytest.raises(advjax.InputError, match="eps=8/255"):
        build(8)
