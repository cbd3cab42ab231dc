"""An RBF-SVM on a quantised layer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from advjax.core.devices import pad_rows
from advjax.core.errors import InputError
from advjax.core.frozen import static
from advjax.core.wrappers import with_derivative_of
from advjax.detectors.base import Detector, FittedDetector
from advjax.detectors.parts.heads import as_weights, labelled
from advjax.detectors.parts.looks import Look, looks_at, pick
from advjax.detectors.parts.material import Material
from advjax.detectors.parts.scales import estimate_scale

_WIDENING = 4.0


class FittedSafetyNet(FittedDetector):
    reads_pooled = True

    cuts: jax.Array
    softness: jax.Array
    support: jax.Array
    pulls: jax.Array
    bias: float
    gamma: float
    layer: int = static()

    def measure(self, look: Look, key: Any) -> jax.Array:
        return self._decision(_code(look.pooled[self.layer], self.cuts), self.gamma)

    def surrogate(self, look: Look, key: Any) -> jax.Array:
        """With sigmoids for the steps, and a wider kernel."""
        layer = look.pooled[self.layer]
        soft = jax.nn.sigmoid((layer - self.cuts) / self.softness).sum(axis=0)
        code = with_derivative_of(_code(layer, self.cuts), soft)
        return self._decision(code, self.gamma / _WIDENING)

    def _decision(self, code: jax.Array, gamma: Any) -> jax.Array:
        kernel = jnp.exp(-gamma * jnp.square(self.support - code).sum(axis=1))
        return kernel @ self.pulls + self.bias


class SafetyNet(Detector):
    """s = Σ αᵢyᵢ·exp(−γ‖c(x) − cᵢ‖²) + b, where c is a late layer in 2 or 4 levels.

    Lu, Issaranon and Forsyth, "SafetyNet", ICCV 2017. Two levels are cut at 0, and four at each
    unit's clean quartiles. γ and the SVM's C are cross-validated, where the paper makes the kernel
    narrow on purpose, to hide its gradient.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem(60)
    >>> detector, key = advjax.detectors.SafetyNet(), jax.random.key(0)
    >>> fitted = detector.fit(model, images, labels, key=key, adversarial=1 - images[:9])
    >>> fitted.score(images, key=key).shape
    (60,)
    """

    supervised = True

    layer: int = static(default=-1)
    levels: int = static(default=4)

    def learn(self, material: Material) -> FittedSafetyNet:
        from sklearn import model_selection, svm  # Slow to import.

        sides = material.clean(), material.adversarial
        clean, fooling = (pick(looks_at(material.model, x).pooled, self.layer) for x in sides)
        cuts = np.quantile(clean, [0.25, 0.5, 0.75], axis=0) if self.levels == 4 else 0 * clean[:1]
        features, classes = labelled(clean, fooling)
        codes = _code(features[:, None], cuts.astype(np.float32))
        grid = {"gamma": np.array([0.25, 1, 4]) / (codes.var(axis=0).sum() or 1), "C": [1, 10]}
        folds = min(3, len(clean), len(fooling))
        search = model_selection.GridSearchCV(
            svm.SVC(class_weight="balanced"), grid, cv=folds, scoring="roc_auc"
        )
        found = search.fit(codes, classes).best_estimator_
        # Padded to the number of images, so that the shapes do not depend on the solution.
        arrays = {
            "cuts": cuts,
            "softness": clean.std(axis=0) / 2 + 1e-2 * estimate_scale(clean),
            "support": pad_rows(found.support_vectors_, len(codes)),
            "pulls": pad_rows(found.dual_coef_[0], len(codes)),
        }
        settings = {"bias": found.intercept_[0], "gamma": found.gamma, "layer": self.layer}
        return FittedSafetyNet(model=material.model, **settings, **as_weights(arrays))

    def validate(self) -> None:
        if self.levels not in (2, 4):
            raise InputError(f"levels is {self.levels!r}; give 2 or 4.")


def _code(layer: Any, cuts: Any) -> Any:
    return (layer > cuts).sum(axis=-2).astype(np.float32)
