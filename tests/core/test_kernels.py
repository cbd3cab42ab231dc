"""The rewritten program must equal the original, whatever the model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

from advjax.core.kernels import with_fast_kernels

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU is rewritten")
RNG = np.random.default_rng(0)
# Few distinct values, so that many pooling windows have ties.
X = RNG.integers(-2, 3, (2, 7, 8, 4)).astype(np.float32)


def weights(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def conv(x, w, strides=(1, 1), padding="SAME", layout=("NHWC", "HWIO", "NHWC"), **options):
    return jax.lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=layout, **options)


def check(layer, *args, like=None):
    """Compares values and gradients, and returns the rewritten program."""

    def function(layer):
        return jax.value_and_grad(lambda *a: jnp.sin(layer(*a)).sum(), tuple(range(len(args))))

    fast, plain = with_fast_kernels(function(layer)), function(like or layer)
    found, expected = (jax.tree.leaves(jax.jit(f)(*args)) for f in (fast, plain))
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=2e-4)
    return str(jax.make_jaxpr(fast)(*args))


pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))


@settings(max_examples=15)
@pytest.mark.parametrize("pool", [nnx.max_pool, nnx.avg_pool])
@given(window=pairs, strides=pairs, padding=st.sampled_from(["VALID", "SAME"]))
def test_pooling(pool, window, strides, padding):
    program = check(lambda x: pool(x, window, strides, padding), X)
    assert "reduce_window" not in program
    assert "select_and_scatter" not in program


def test_min_pooling_and_large_windows_stay_right():
    check(lambda x: nnx.min_pool(x, (2, 2), (2, 2)), X)
    check(lambda x: nnx.max_pool(x, (7, 8), (1, 1), "SAME"), X)


margins = st.tuples(st.integers(-1, 3), st.integers(-1, 3))


@pytest.mark.heavy
@settings(max_examples=8)
@given(
    sides=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    strides=pairs,
    padding=st.tuples(margins, margins),
    outputs=st.sampled_from([2, 8, 16, 20]),
)
@pytest.mark.parametrize("inputs", [1, 3, 6, 16])
def test_convolutions_with_any_padding(inputs, sides, strides, padding, outputs):
    kernel = weights(*sides, inputs, outputs) / max(4, inputs)
    x = RNG.integers(-2, 3, (2, 7, 8, inputs)).astype(np.float32)
    edges = [(0, 0, 0), *((*each, 0) for each in padding), (0, 0, 0)]

    def padded_first(x):
        return conv(
            jax.lax.optimization_barrier(jax.lax.pad(x, 0.0, edges)), kernel, strides, "VALID"
        )

    check(lambda x: conv(x, kernel, strides, padding), x, like=padded_first)


CONVOLUTIONS = {
    "plain": (conv, (3, 3, 4, 5)),
    "strided": (lambda x, w: conv(x, w, (2, 3), ((1, 0), (2, 1))), (4, 2, 4, 5)),
    "dilated": (lambda x, w: conv(x, w, rhs_dilation=(2, 1)), (3, 3, 4, 5)),
    "transposed": (lambda x, w: jax.lax.conv_transpose(x, w, (2, 2), "SAME"), (3, 3, 4, 2)),
    "grouped": (lambda x, w: conv(x, w, feature_group_count=2), (3, 3, 2, 6)),
    "depthwise": (lambda x, w: conv(x, w, (2, 1), feature_group_count=4), (3, 2, 1, 4)),
    "channels first": (lambda x, w: conv(x, w, layout=("NCHW", "OIHW", "NCHW")), (5, 7, 3, 3)),
    "one axis": (lambda x, w: conv(x[0], w, (1,), layout=("NWC", "WIO", "NWC")), (3, 4, 5)),
    "inside jit": (jax.jit(conv), (3, 3, 4, 5)),
    "inside checkpoint": (jax.checkpoint(conv), (3, 3, 4, 5)),
    "inside scan": (
        lambda x, w: jax.lax.scan(lambda x, w: (conv(x, w) / 6, 0), x, w)[0],
        (2, 3, 3, 4, 4),
    ),
    "inside cond": (
        lambda x, w: jax.lax.cond(x[0, 0, 0, 0] < 9, conv, lambda x, w: x, x, w),
        (3, 3, 4, 4),
    ),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_are_equal_and_channels_last(name):
    layer, shape = CONVOLUTIONS[name]
    program = check(layer, X, weights(*shape) / 4)
    fast_layouts = sum(program.count(f"rhs_spec={spec}") for spec in ("(3, 2, 0, 1)", "(2, 1, 0)"))
    assert program.count("rhs_spec=") == fast_layouts > 0


def test_a_custom_gradient_is_kept():
    @jax.custom_vjp
    def rounded(x):
        return jnp.round(nnx.max_pool(x, (2, 2), (1, 1), "SAME") / 3)

    rounded.defvjp(lambda x: (rounded(x), None), lambda _, g: (7 * g,))
    check(rounded, X)
