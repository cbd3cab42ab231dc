"""A Gaussian process on the softmax vector."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from advjax.core import losses
from advjax.core.errors import check_count
from advjax.core.frozen import static
from advjax.detectors.base import Detector, FittedDetector
from advjax.detectors.parts.heads import as_weights, labelled
from advjax.detectors.parts.looks import Look, looks_at
from advjax.detectors.parts.material import Material
from advjax.detectors.parts.store import root


class FittedGaussianProcess(FittedDetector):
    """Laplace's approximation: the latent has mean k·pulls and variance v − ‖whitener·k‖²."""

    reads_pooled = True

    points: jax.Array
    pulls: jax.Array
    whitener: jax.Array
    variance: float
    length: float

    def measure(self, look: Look, key: Any) -> jax.Array:
        distances = root(jnp.square(self.points - jax.nn.softmax(look.logits)).sum(axis=1))
        kernel = self.variance * jnp.exp(-distances / self.length)
        doubt = jnp.maximum(self.variance - jnp.square(self.whitener @ kernel).sum(), 0)
        return kernel @ self.pulls / jnp.sqrt(1 + jnp.pi * doubt / 8)

    def surrogate(self, look: Look, key: Any) -> jax.Array:
        """Confidence, which is what the process learns; its own slope follows single points."""
        return losses.log_odds(look.logits, look.label)


class GaussianProcess(Detector):
    """A GP classifier on p(x), with the kernel v·exp(−‖p − p′‖/ℓ). s is its predictive logit.

    It mostly learns that low confidence is suspect, so compare it with `Softmax`.

    Lee et al., "Adversarial detection with Gaussian process regression-based detector", KSII
    Transactions on Internet and Information Systems, 2019. The search for ℓ starts at 1, not 0.001.

    Attributes:
        points: the most clean and adversarial images together. Fitting is cubic in them.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem(60)
    >>> detector, key = advjax.detectors.GaussianProcess(), jax.random.key(0)
    >>> fitted = detector.fit(model, images, labels, key=key, adversarial=1 - images[:9])
    >>> fitted.score(images, key=key).shape
    (60,)
    """

    supervised = True

    points: int = static(default=600)

    def learn(self, material: Material) -> FittedGaussianProcess:
        from scipy import linalg, special  # Slow to import.
        from sklearn import gaussian_process as gp

        sides = material.clean(), material.adversarial
        count = min(self.points // 2, *map(len, sides))
        logits, classes = labelled(*(looks_at(material.model, x).logits[:count] for x in sides))
        points = special.softmax(logits, axis=1)
        kernel = gp.kernels.ConstantKernel(1, (1e-2, 1e3)) * gp.kernels.Matern(1, (1e-4, 1e3), 0.5)
        with warnings.catch_warnings(action="ignore"):  # Separable data ends at a bound.
            found = gp.GaussianProcessClassifier(kernel).fit(points, classes).base_estimator_
        whitener = linalg.solve_triangular(found.L_, np.diag(found.W_sr_), lower=True)
        variance, length = np.exp(found.kernel_.theta)
        arrays = as_weights({"points": points, "pulls": classes - found.pi_, "whitener": whitener})
        return FittedGaussianProcess(
            model=material.model, variance=variance, length=length, **arrays
        )

    def validate(self) -> None:
        check_count("points", self.points, least=4)
