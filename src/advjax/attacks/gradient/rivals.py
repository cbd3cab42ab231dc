"""The classes that may overtake the label, and their linearised boundaries."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from advjax.core.norms import NORMS, unblocked
from advjax.engine import Oracle


class Rivals(NamedTuple):
    classes: jax.Array
    gaps: jax.Array  # z_y − z_k, as predicted at the current point.
    slopes: jax.Array  # The dual norm of its gradient, as last measured.

    @classmethod
    def among(cls, classes: jax.Array) -> "Rivals":
        unmeasured = jnp.ones(len(classes), jnp.float32)
        return cls(classes, unmeasured, unmeasured)

    def distances(self) -> jax.Array:
        """To each linearised boundary; very far where the gradient is zero."""
        return jnp.where(self.slopes > 0, jnp.nan_to_num(self.gaps / self.slopes), 1e30)

    def measure(
        self,
        point: jax.Array,
        oracle: Oracle,
        norm: str,
        count: int,
        free_only: jax.Array | bool = False,
    ) -> "Planes":
        """Takes the gradients of the `count` rivals that seem nearest.

        With `free_only`, it drops the parts of them that the edge of [0, 1] blocks.
        """
        label = oracle.goal.label
        _, which = jax.lax.top_k(-jnp.abs(self.distances()), min(count, len(self.classes)))
        logits, normals = oracle.gradient(point, lambda z: z[self.classes[which]] - z[label])
        normals = jnp.where(free_only, unblocked(normals, point), normals)
        slopes = self.slopes.at[which].set(jax.vmap(NORMS[NORMS[norm].dual].size)(normals))
        gaps = logits[label] - logits[self.classes]
        return Planes(Rivals(self.classes, gaps, slopes), which, normals)


class Planes(NamedTuple):
    """The boundaries just measured. A move d crosses one when its normal · d exceeds its gap."""

    rivals: Rivals
    which: jax.Array
    normals: jax.Array

    def nearest(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The nearest one's normal, gap and distance."""
        distances = self.rivals.distances()[self.which]
        index = jnp.abs(distances).argmin()
        return self.normals[index], self.rivals.gaps[self.which[index]], distances[index]

    def rivals_after(self, move: jax.Array) -> Rivals:
        closed = (self.normals * move).sum(axis=(1, 2, 3))
        return self.rivals._replace(gaps=self.rivals.gaps.at[self.which].add(-closed))
