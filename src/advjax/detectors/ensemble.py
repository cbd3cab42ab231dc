"""Several detectors as one."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from advjax.core.errors import InputError, check_choice, check_count, check_real
from advjax.core.frozen import static
from advjax.detectors.base import Detector, FittedDetector
from advjax.detectors.parts.heads import Logistic, Rank, as_weights
from advjax.detectors.parts.looks import Look
from advjax.detectors.parts.material import Material, NotApplicableError


class FittedEnsemble(FittedDetector):
    """The members share this detector's model, and hold none."""

    members: tuple[FittedDetector, ...]
    ranks: tuple[Rank, ...]
    head: Logistic | None
    votes: int = static()

    @property
    def random(self) -> bool:  # type: ignore[override]
        return any(member.random for member in self.members)

    @property
    def reads_pooled(self) -> bool:  # type: ignore[override]
        return all(member.reads_pooled for member in self.members)

    @property
    def has_user_code(self) -> bool:
        return any(member.has_user_code for member in self.members)

    @property
    def passes(self) -> int:  # type: ignore[override]
        counts = [member.passes for member in self.members]
        return sum(counts) - max(0, sum(map(bool, counts)) - 1)

    def measure(self, look: Look, key: Any) -> jax.Array:
        return self._joined([member.measure(look, key) for member in self._with_model()])

    def attackable(self, look: Look, key: Any) -> jax.Array:
        return self._joined([member.attackable(look, key) for member in self._with_model()])

    def _with_model(self) -> list[FittedDetector]:
        return [member.replace(model=self.model) for member in self.members]

    def _joined(self, scores: list[jax.Array]) -> jax.Array:
        ranks = jnp.stack([rank(score) for rank, score in zip(self.ranks, scores, strict=True)])
        return jnp.sort(ranks)[-self.votes] if self.head is None else self.head(ranks)


class Ensemble(Detector):
    """Joins detectors by u_j, each score's rank among held-out clean images.

    s is Σ w_j·u_j ("weighted"), the m-th largest u_j ("vote", which flags when m members do), or a
    logistic regression on them ("logistic"). Joining weak members does little against an attacker
    who knows them.

    Zhou et al., "Survey on adversarial example detection of images", Journal of Software, 2024,
    propose this without formulas. The members are fitted without the first quarter of the images
    (1,000 at most), nor, for "logistic", the first half of the examples.

    Attributes:
        members: detectors that do not retrain the model. Their reformers are not used.
        weights: for "weighted"; by default equal.
        votes: m.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem(60)
    >>> detector, key = Ensemble(members=[advjax.detectors.PCA()]), jax.random.key(0)
    >>> fitted = detector.fit(model, images, labels, key=key)
    >>> fitted.score(images, key=key).shape
    (60,)
    """

    members: Sequence[Detector]
    combine: str = static(default="weighted")
    weights: Any = None
    votes: int = static(default=1)

    @property
    def supervised(self) -> bool:  # type: ignore[override]
        return self.combine == "logistic" or any(member.supervised for member in self.members)

    def learn(self, material: Material) -> FittedEnsemble:
        model, held, key = material.model, material.held, material.key
        own = len(material.adversarial) // 2 if self.combine == "logistic" else 0
        members = []
        for member in self.members:
            window = held, member.most_images
            rest = material.take_images(*window), material.labels[material.get_rows(*window)]
            taught = {}
            if member.supervised:
                taught = {"adversarial": material.adversarial[own:], "noisy": material.noisy}
            members.append(member.fit(model, *rest, key=key, progress=material.progress, **taught))
            if members[-1].model is not model:
                raise NotApplicableError(
                    f"{type(member).__name__} retrains the model that all share."
                )
        held_images = material.take_images(count=held)
        ranks = [Rank.fit(member.score(held_images, key=key)) for member in members]

        def ranked(images: Any) -> np.ndarray:
            pairs = zip(members, ranks, strict=True)
            return np.column_stack([rank(member.score(images, key=key)) for member, rank in pairs])

        head = None
        if self.combine == "logistic":
            clean = [held_images, *([] if material.noisy is None else [material.noisy])]
            head = Logistic.fit(
                np.concatenate(list(map(ranked, clean))), ranked(material.adversarial[:own])
            )
        elif self.combine == "weighted":
            weights = np.ones(len(members)) if self.weights is None else np.asarray(self.weights)
            head = Logistic(weights=as_weights(weights / weights.sum()), bias=0.0)
        bare = tuple(member.replace(model=None) for member in members)
        return FittedEnsemble(
            model=model, members=bare, ranks=tuple(ranks), head=head, votes=self.votes
        )

    def validate(self) -> None:
        members = self.members
        if (
            not isinstance(members, Sequence)
            or not members
            or not all(isinstance(m, Detector) for m in members)
        ):
            raise InputError("members takes a list of detectors that are not yet fitted.")
        check_choice("combine", self.combine, ("weighted", "vote", "logistic"))
        check_count("votes", self.votes)
        if self.votes > len(members):
            raise InputError(f"votes is {self.votes}, but there are {len(members)} members.")
        if self.weights is not None:
            check_real("weights", self.weights, several=True)
            if np.shape(self.weights) != (len(members),) or not np.any(self.weights):
                raise InputError(f"weights needs {len(members)} values, of which one is above 0.")
