"""A two-sample test on a whole batch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from advjax.core.errors import InputError, check_count, check_real
from advjax.core.frozen import Frozen, static
from advjax.core.inputs import check_images, check_key, to_unit
from advjax.core.solvers import divide
from advjax.detectors.parts.store import root

_MOST_IMAGES = 10_000


class Comparison(NamedTuple):
    statistic: Any
    p_value: Any


class MMD(Frozen):
    """Whether a batch comes from the clean images' distribution. It gives no score for an image.

    MMD² = mean k(x, x′) + mean k(y, y′) − 2·mean k(x, y) over distinct images, with a Gaussian
    kernel on the pixels. The p-value is from random splits of the pooled images. The clean ones
    must not include the batch's sources, and any harmless shift is rejected too.

    Grosse et al., "On the (statistical) detection of adversarial examples", 2017.

    Attributes:
        bandwidth: by default the median distance.

    >>> import advjax
    >>> _, images, _ = advjax.models.toy_problem(60)
    >>> found = MMD(permutations=99).test(images[:30], images[30:] / 2, key=jax.random.key(0))
    >>> print(found.p_value)
    0.01
    """

    permutations: int = static(default=1000)
    bandwidth: float | None = None

    def test(self, clean_images: Any, images: Any, *, key: jax.Array) -> Comparison:
        """Pure."""
        first, second = check_images(clean_images), check_images(images)
        if first.shape[1:] != second.shape[1:]:
            raise InputError(f"The images differ in shape: {first.shape[1:]}, {second.shape[1:]}.")
        if min(len(first), len(second)) < 2 or len(first) + len(second) > _MOST_IMAGES:
            raise InputError(
                f"MMD takes 2 images or more of each kind, and {_MOST_IMAGES:,} in all."
            )
        return self._test(first, second, check_key(key, needed=True))

    @jax.jit
    def _test(self, first: jax.Array, second: jax.Array, key: jax.Array) -> Comparison:
        m, n = len(first), len(second)
        points = jnp.concatenate([to_unit(first), to_unit(second)]).reshape(m + n, -1)
        points -= points.mean(axis=0)  # A common offset would cancel the significant digits.
        with jax.default_matmul_precision("highest"):
            lengths = jnp.square(points).sum(axis=1)
            squares = jnp.maximum(lengths + lengths[:, None] - 2 * points @ points.T, 0)
            width: Any = self.bandwidth
            if width is None:
                width = root(jnp.median(squares[jnp.triu_indices(m + n, 1)]), 1e-12 * lengths.max())
            kernel = jnp.exp(-divide(squares, 2 * width**2)) * (1 - jnp.eye(m + n))
            actual = (jnp.arange(m + n) < m).astype(jnp.float32)
            splits = jnp.tile(actual, (self.permutations, 1))
            x = jnp.vstack([actual, jax.random.permutation(key, splits, 1, independent=True)])
            to_x, to_y = x @ kernel, (1 - x) @ kernel
        within = (to_x * x).sum(1) / (m * (m - 1)) + (to_y * (1 - x)).sum(1) / (n * (n - 1))
        statistics = within - 2 * (to_y * x).sum(1) / (m * n)
        return Comparison(statistics[0], (statistics >= statistics[0] - 1e-6).mean())

    def validate(self) -> None:
        check_count("permutations", self.permutations)
        if self.bandwidth is not None:
            check_real("bandwidth", self.bandwidth, positive=True)
