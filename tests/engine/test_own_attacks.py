"""Attacks of other shapes fit the engine: populations, line searches, labels alone."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import advjax
from advjax import Classifier
from tests.problems import KEY, affine, boundary_distances, linear_problem


class Point(NamedTuple):
    point: jax.Array


class Population(advjax.Attack):
    """Many points a step, of which fewer are real early on, as in HopSkipJump and one-pixel."""

    access = "scores"
    norm = "l0"
    steps: int = advjax.static(default=8)
    eps: float = 8.0

    def init(self, oracle):
        return Point(oracle.image)

    def step(self, state, oracle):
        flat = jnp.tile(state.point.ravel(), (32, 1))
        where = jax.random.randint(oracle.key(), (32,), 0, flat.shape[1])
        points = flat.at[jnp.arange(32), where].set(jnp.arange(32.0) % 2)
        points, real = points.reshape(32, *oracle.image.shape), jnp.arange(32) < 25 + oracle.step
        leads = oracle.goal.lead(oracle.logits(points, where=real))
        return Point(points[jnp.where(real, leads, -jnp.inf).argmax()])


class Bracket(NamedTuple):
    point: jax.Array
    inside: jax.Array
    outside: jax.Array


class Bisection(advjax.Attack):
    """A line search of one trial a step, which ends when each image has converged."""

    access = "labels"
    steps: int = advjax.static(default=50)
    start: jax.Array

    def init(self, oracle):
        return Bracket(self.start, self.start, oracle.image)

    def step(self, state, oracle):
        fooled = oracle.fools(state.point)
        inside = jnp.where(fooled, state.point, state.inside)
        outside = jnp.where(fooled, state.outside, state.point)
        return Bracket((inside + outside) / 2, inside, outside)

    def finished(self, state):
        return jnp.abs(state.inside - state.outside).max() < 1e-5


def without_gradients(model):
    def apply(params, images):
        shape = jax.ShapeDtypeStruct((len(images), len(params["b"])), jnp.float32)
        return jax.pure_callback(affine, shape, params, images, vmap_method="sequential")

    return Classifier.from_fn(apply, model.params)


def test_a_population_is_counted_exactly_and_its_best_member_kept():
    model, images, labels = linear_problem()
    result = Population()(model, images, labels, key=KEY)
    assert result.success.all()
    assert (result.distance <= 8).all()
    assert not result.backward_passes.any()
    # Besides the queries: the clean image, the last point and perhaps the final check.
    assert set(np.asarray(result.forward_passes) - sum(range(25, 33))) <= {2, 3}


def test_a_label_only_search_needs_no_gradient():
    model, images, labels = linear_problem(classes=2, count=16)
    image = images[labels == 0][:1]
    normal = (model.params["w"] @ np.float32([-1, 1])).reshape(image.shape[1:])
    attack = Bisection(start=image[0] + normal / jnp.linalg.norm(normal))
    result = attack(without_gradients(model), image, np.array([0]))
    exact = boundary_distances(model, image, np.array([0]), "l2").min()
    assert result.distance[0] == pytest.approx(exact, abs=1e-3)
    assert result.forward_passes[0] < 25


def test_a_point_outside_the_ball_or_the_box_never_counts():
    class Cheat(advjax.Attack):
        norm = "linf"
        eps: float
        stride: float

        def init(self, oracle):
            return Point(oracle.image)

        def step(self, state, oracle):
            return Point(state.point + self.stride * jnp.sign(oracle.gradient(state.point)[1]))

    problem = linear_problem()
    assert Cheat(eps=0.2, stride=0.2)(*problem).success.all()
    assert not Cheat(eps=0.2, stride=0.201)(*problem).success.any()
    assert not Cheat(eps=1, stride=1)(*problem).success.any()


def test_an_attack_gets_only_the_access_that_it_declares():
    class Greedy(Population):
        access = "labels"

    with pytest.raises(advjax.InputError, match="declares access to labels"):
        Greedy()(*linear_problem(), key=KEY)
