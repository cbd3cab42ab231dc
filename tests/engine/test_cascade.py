"""The members of a cascade share one query limit."""

import jax
import numpy as np
import pytest

import advjax
from advjax import attacks, defenses
from advjax.engine.cascade import Cascade
from tests.problems import KEY, linear_problem


class TwoSquares(Cascade):
    access = "scores"
    norm = "linf"
    eps = 1e-5
    queries: int | None = advjax.static(default=None)
    member_queries: int | None = advjax.static(default=None)

    def members(self):
        return [attacks.Square(eps=self.eps, steps=30, queries=self.member_queries)] * 2


@pytest.mark.parametrize(
    ("model_limit", "settings", "expected"),
    [
        (45, {}, 45),
        (20, {}, 20),
        (None, {"queries": 45}, 45),
        pytest.param(45, {"member_queries": 10}, 20, marks=pytest.mark.slow),
    ],
)
def test_the_members_spend_the_limit_and_no_more(model_limit, settings, expected):
    model, images, labels = linear_problem()
    model = defenses.Restricted(access="scores", queries=model_limit)(model)
    result = advjax.run(TwoSquares(**settings), model, images, labels, key=KEY)
    assert not result.success.any()
    # Each member keeps one query back to confirm a success.
    assert expected - 2 <= result.forward_passes.min() <= result.forward_passes.max() <= expected


def test_the_limit_holds_under_jit():
    model, images, labels = linear_problem()
    result = jax.jit(TwoSquares(queries=45).__call__)(model, images, labels, key=KEY)
    np.testing.assert_array_equal(result.forward_passes, 44)
