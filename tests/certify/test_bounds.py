import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from hypothesis import given, strategies

import advjax
from advjax import Classifier, attacks, certify, defenses, models
from advjax.core.norms import NORMS
from tests.problems import KEY, SHAPE, boundary_distances, linear_problem, needs_assets, published

IMAGES = np.clip(np.random.default_rng(0).uniform(-0.1, 1.1, (4, *SHAPE)), 0, 1).astype(np.float32)
WEIGHTS = {
    "conv": (3, 3, 3, 4),
    "inner": (3, 3, 4, 4),
    "scale": (4,),
    "dense": (48, 8),
    "last": (8, 4),
}


def conv(x, kernel):
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def everything(w, x):
    """Each supported operation, with negative scales and overlapping, padded windows."""
    x = nnx.max_pool(nnx.relu(conv((x - 0.5) / 0.7, w["conv"])), (3, 3), (2, 2), "SAME")
    x = jnp.maximum(x, 0.1 - conv(x, w["inner"]) * w["scale"])
    x = x + nnx.avg_pool(nnx.relu6(8 * x), (2, 2), padding="SAME")
    hidden = x.reshape(len(x), -1) @ w["dense"]
    sides = [jnp.tanh(hidden[:, :4] / 8), nnx.sigmoid(hidden[:, 4:]) - x.max(axis=(1, 2))]
    return jnp.concatenate(sides, axis=1) @ w["last"]


def drawn(seed):
    rng = np.random.default_rng(seed)
    weights = {name: np.float32(rng.normal(size=shape) / 4) for name, shape in WEIGHTS.items()}
    model = Classifier.from_fn(everything, weights)
    return model, IMAGES, np.asarray(forward(model, IMAGES)).argmax(axis=1)


forward = jax.jit(lambda model, images: model(images))


@functools.partial(jax.jit, static_argnums=0)
def lowest_margins(norm, model, images, labels, eps):
    """The least z_y − z_k found by descent on each, and at random points of the ball's surface."""
    project = NORMS[norm].project

    def lowest(image, label, rival, key):
        def margin(point):
            logits = model(point[None])[0]
            return logits[label] - logits[rival]

        def descend(point, _):
            value, gradient = jax.value_and_grad(margin)(point)
            move = eps / 2 * NORMS[norm].direction(-gradient, point)
            return project(point + move, image, eps), value

        start = project(image + 4 * jax.random.normal(key, image.shape), image, eps)
        return jax.lax.scan(descend, start, length=10)[1].min()

    starts = jax.vmap(lowest, (None, None, None, 0))
    rivals = jax.vmap(lambda *a: starts(*a, jax.random.split(KEY, 4)).min(), (None, None, 0))
    return jax.vmap(rivals, (0, 0, None))(images, labels, jnp.arange(4))


@pytest.mark.parametrize(
    ("norm", "scale"),
    [
        ("linf", 1),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [("l2", 6), ("l1", 20)]),
    ],
)
@given(seed=strategies.integers(0, 999), eps=strategies.sampled_from([1e-3, 0.01, 0.03, 0.1, 2]))
def test_no_sampled_or_attacked_point_violates_a_bound(norm, scale, seed, eps):
    # In Linf a radius of 1 already covers the whole box.
    problem, eps = drawn(seed), float(min(eps, 1) if norm == "linf" else eps * scale)
    found = np.asarray(lowest_margins(norm, *problem, eps))
    loose, tight = (kind(norm=norm, eps=eps)(*problem) for kind in (certify.IBP, certify.CROWN))
    assert np.all(loose.margins <= tight.margins + 1e-4)
    assert np.all(tight.margins <= found + 1e-5)
    assert np.all(found[np.asarray(tight.certified)] >= 0)


def two_relus(weights, images):
    x = images.reshape(len(images), -1) - 0.5
    return ((x @ weights[0]).clip(0) @ weights[1]).clip(0) @ weights[2] + weights[3]


@pytest.mark.parametrize("seed", range(3))
def test_l1_bounds_hold_at_every_corner_and_are_tight_in_a_small_ball(seed):
    rng, image = np.random.default_rng(seed), linear_problem(count=1, seed=seed)[1]
    weights = [np.float32(rng.normal(size=shape)) for shape in [(144, 8), (8, 8), (8, 4), 4]]
    # A slight lead, so that CROWN cannot stop at its cheaper bounds.
    weights[3] += np.float32([0.001, 0, 0, 0]) - two_relus(weights, image)[0]
    problem = Classifier.from_fn(two_relus, weights), image, [0]
    corners = np.vstack([np.eye(144), -np.eye(144)]).reshape(-1, *SHAPE)
    for eps in (0.4, 0.1, 0.002):
        logits = two_relus(weights, image + NORMS["l1"].allowance(eps, 144) * corners)
        found = (logits[:, :1] - logits).min(axis=0)
        loose, tight = (kind(norm="l1", eps=eps)(*problem) for kind in (certify.IBP, certify.CROWN))
        assert np.all(loose.margins <= tight.margins + 1e-4)
        assert np.all(tight.margins <= found + 1e-4)
    # The last ball holds no kink, so its lowest point is a corner.
    np.testing.assert_allclose(tight.margins[0], found, atol=1e-4)
    assert found.min() < -0.002


def test_bounds_are_exact_at_radius_zero_and_crown_is_tighter_beyond():
    model, images, labels = problem = drawn(0)
    logits = np.asarray(forward(model, images))
    for kind in (certify.IBP, certify.CROWN):
        margins = kind(eps=0)(*problem).margins
        np.testing.assert_allclose(margins, logits.max(1, keepdims=True) - logits, atol=1e-4)
    loose, tight = (kind(eps=0.05)(*problem).margins for kind in (certify.IBP, certify.CROWN))
    assert tight.sum() > loose.sum() + 1
    assert not certify.CROWN(eps=0)(model, images, (labels + 1) % 4).certified.any()


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_a_linear_model_is_certified_up_to_its_boundary(norm):
    problem = linear_problem()
    exact = boundary_distances(*problem, norm).min(axis=1)
    for eps in np.concatenate([0.99 * exact, 1.01 * exact]):
        proof = certify.CROWN(norm=norm, eps=eps)(*problem)
        # In L1 the box binds, and then the true distance is further.
        assert np.all(proof.certified == (exact > eps)) or norm == "l1"
        assert np.all(proof.certified >= (exact > eps))
        np.testing.assert_allclose(proof.radius, proof.certified * eps, rtol=1e-6)


def test_one_relu_has_the_textbook_bounds():
    # z₀ − z₁ = 1 − relu(4x − 1) + 2x for x in [0, 1], whose least value is 0 at x = 1.
    def apply(_, x):
        x = x.reshape(len(x), 1)
        return jnp.concatenate([1 + 2 * x, nnx.relu(4 * x - 1)], axis=1)

    problem = Classifier.from_fn(apply), np.full((1, 1, 1, 1), 0.5, np.float32), [0]
    assert certify.IBP(eps=0.5)(*problem).margins[0, 1] == pytest.approx(-2, abs=1e-5)
    for intervals in ("crown", "ibp"):
        proof = jax.jit(certify.CROWN(eps=0.5, intervals=intervals).__call__)(
            *problem[:2], np.zeros(1, int)
        )
        assert proof.margins[0, 1] == pytest.approx(0, abs=1e-5)
        assert not proof.certified[0]


# Each has the least margin given, and a derivative or a radius that is easy to get wrong.
TRAPS = {
    "stopped": (lambda v: jax.lax.stop_gradient(nnx.relu(v)).sum(1) - 1.9, -0.7),
    "bpda": (lambda v: advjax.bpda(lambda v: jnp.clip(4 * v - 1.5, 0, 1))(v)[:, 0] - 0.3, -0.3),
    "clamped": (lambda v: nnx.relu(v)[:, jnp.array([4])].sum(1) - 0.45, -0.15),
    "filled": (
        lambda v: nnx.relu(v.take(jnp.array([0, 9]), 1, fill_value=-0.2).sum(1)) - 0.25,
        -0.15,
    ),
    "steep": (lambda v: nnx.relu(7e6 * v[:, 0] - 3.5e6 + 1) - 0.03, -0.03),
}


@pytest.mark.parametrize("name", TRAPS)
def test_awkward_operations_are_bounded_soundly(name):
    margin, least = TRAPS[name]
    model = Classifier.from_fn(
        lambda _, x: jnp.pad(margin(x.reshape(-1, 4))[:, None], [(0, 0), (0, 1)])
    )
    proof = certify.CROWN(eps=0.2)(model, np.full((1, 2, 2, 1), 0.5, np.float32), [0])
    assert proof.margins[0, 1] <= least + 1e-5


class Normed(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.BatchNorm(use_running_average=True)(linen.Conv(4, (3, 3), 2)(x))
        return linen.Dense(4)(linen.Dropout(0.5, deterministic=True)(linen.relu(x)).mean((1, 2)))


def resnet():
    settings = {"blocks": 1, "widths": (2, 4), "strides": (1, 2)}
    module = nnx.jit(lambda: models.ResNet(SHAPE, 4, **settings, rngs=nnx.Rngs(0)))()
    module.bn1.scale[...] = jnp.array([-2.0, 1.0])
    module.eval()
    return Classifier.from_flax(module, mean=0.5, std=0.25)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build", [resnet, lambda: Classifier.from_flax(Normed(), jax.jit(Normed().init)(KEY, IMAGES))]
)
def test_flax_models_need_no_change(build):
    model = build()
    problem = model, IMAGES, advjax.predict(model, IMAGES)
    hidden = defenses.Restricted(access="labels")(model)
    margins = certify.CROWN(eps=0.05)(hidden, *problem[1:]).margins
    found = lowest_margins("linf", *problem, 0.05)
    assert np.all(margins <= found + 1e-5)
    assert np.all(margins > found - 3)


UNSUPPORTED = {
    "gelu": nnx.gelu,
    "silu": nnx.silu,
    "leaky": nnx.leaky_relu,
    "round": jnp.round,
    "inverse": lambda x: 1 / (1 + x),
    "bfloat16": lambda x: x.astype(jnp.bfloat16).astype(jnp.float32),
    "loop": lambda x: jax.lax.fori_loop(0, 2, lambda _, y: y / 2, x),
    "sort": jnp.sort,
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_an_unsupported_operation_is_an_error(name):
    model, images, labels = linear_problem()
    with pytest.raises(certify.UnsupportedModelError, match="no sound bound"):
        certify.IBP(eps=0.01)(advjax.preprocessed(model, UNSUPPORTED[name]), images, labels)


def test_a_random_model_and_a_missing_radius_are_errors():
    model, images, labels = linear_problem()
    with pytest.raises(certify.UnsupportedModelError, match="deterministic"):
        certify.CROWN(eps=0.1)(defenses.Noise()(model), images, labels, key=KEY)
    with pytest.raises(advjax.InputError, match="eps="):
        certify.CROWN()(model, images, labels)


@needs_assets
@pytest.mark.heavy
@pytest.mark.slow
@pytest.mark.parametrize("count", [40, 10_000])
def test_crown_matches_the_published_figures(count):
    problem = published("cifar10_resnet2b", count)
    for eps, figure in {1 / 255: 0.5716, 2 / 255: 0.2688}.items():
        certified = certify.CROWN(eps=eps)(*problem).certified
        assert abs(certified.mean() - figure) < 2 * np.sqrt(figure * (1 - figure) / count)
    assert not advjax.run(attacks.BIM(eps=eps), *problem).success[certified].any()
