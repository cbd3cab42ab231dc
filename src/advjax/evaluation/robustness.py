"""Accuracy under attack."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from advjax.core import spool
from advjax.core.classifier import Classifier
from advjax.core.errors import InputError, check_choice, check_real
from advjax.core.inputs import check_images, clean_images
from advjax.core.norms import NORMS
from advjax.engine import Attack, Result
from advjax.engine.run import run


class Share(NamedTuple):
    """A proportion with its 95% Wilson interval."""

    value: float
    low: float
    high: float


class Curve(NamedTuple):
    """The share of images not yet broken at each radius."""

    radii: np.ndarray
    accuracy: np.ndarray


class QueryCurve(NamedTuple):
    queries: np.ndarray
    success: np.ndarray


class WorstCase(NamedTuple):
    """By norm: each image's least distance to any example, and whether it survives the radius."""

    distances: dict[str, np.ndarray]
    survives: dict[str, np.ndarray]

    @classmethod
    def from_distances(
        cls, nearest: dict[str, np.ndarray], radii: Mapping[str, float], image_size: int
    ) -> "WorstCase":
        limits = {norm: NORMS[norm].allowance(eps, image_size) for norm, eps in radii.items()}
        return cls(nearest, {norm: nearest[norm] > limit for norm, limit in limits.items()})

    @property
    def union(self) -> np.ndarray:
        """Whether each image survives in every norm."""
        return np.all(list(self.survives.values()), axis=0)


def share(flags: Any) -> Share:
    from scipy import stats  # Slow to import.

    test = stats.binomtest(int(np.sum(flags)), len(flags))
    return Share(float(test.statistic), *map(float, test.proportion_ci(method="wilson")))


def mark_incorrect(result: Result, incorrect: Any) -> Result:
    """Gives the `incorrect` clean images the form of misclassified ones: success at distance 0.

    An attack can fail on an image that a guard rejects, and a targeted attack on one that is
    misclassified. Neither is robust, and neither belongs in an attack success rate.
    """
    incorrect = np.asarray(incorrect)
    distance = np.where(incorrect, 0, result.distance)
    return result._replace(success=np.asarray(result.success) | incorrect, distance=distance)


def distances(result: Result, images: Any, norm: str) -> np.ndarray:
    """A result's distances in any norm, whichever the attack used; 0 for a rejected clean image."""
    if result.images.shape != np.shape(images):
        raise InputError(f"A result is for images {result.images.shape}, not {np.shape(images)}.")
    measure = jax.jit(jax.vmap(NORMS[norm].distance))
    measured = spool.map_chunks(measure, np.asarray(result.images), clean_images(images))
    return np.where(result.rejected, 0, np.where(result.success, measured, np.inf))


def worst_case(results: Iterable[Result], images: Any, radii: Mapping[str, float]) -> WorstCase:
    """Measures every example, whichever attack found it, in each norm of `radii`.

    Schott et al., "Towards the first adversarially robust neural network model on MNIST", 2019.

    >>> import advjax
    >>> problem = advjax.models.toy_problem()
    >>> results = [advjax.attacks.FMN(norm="l0", steps=100)(*problem)]
    >>> worst = worst_case(results, problem[1], {"linf": 0.01, "l0": 4})
    >>> print(worst.survives["linf"].mean(), worst.survives["l0"].mean(), worst.union.mean())
    1.0 0.0 0.0
    """
    images = check_images(images)
    results = [results] if isinstance(results, Result) else list(results)
    if not results or not radii:
        raise InputError('worst_case needs a result or more, and radii such as {"l2": 0.5}.')
    nearest = {}
    for norm, eps in radii.items():
        check_choice("norm", norm, NORMS)
        check_real(f"The radius in {norm}", eps)
        nearest[norm] = np.min([distances(result, images, norm) for result in results], axis=0)
    return WorstCase.from_distances(nearest, radii, images[0].size)


def accuracy_against_radius(distances: Any) -> Curve:
    """The whole curve, from the `Result` of a minimum-norm attack, or distances of `worst_case`.

    >>> [values.tolist() for values in accuracy_against_radius([0, 0.5, 2, np.inf])]
    [[0.0, 0.5, 2.0], [0.75, 0.5, 0.25]]
    """
    if isinstance(distances, Result):
        distances = mark_incorrect(distances, distances.rejected).distance
    distances = np.sort(distances)
    radii = np.unique(np.append(distances[np.isfinite(distances)], np.float32(0)))
    return Curve(radii, 1 - np.searchsorted(distances, radii, "right") / len(distances))


def success_against_queries(result: Result, within: Any = np.inf) -> QueryCurve:
    """The share of the correctly classified images broken by each number of forward passes.

    The attack must have stopped at each image's first success: by `stop_early` if it has a radius,
    and otherwise by `good_enough=within`.

    >>> import advjax
    >>> attack = advjax.attacks.HopSkipJump(good_enough=0.5)
    >>> result = attack(*advjax.models.toy_problem(), key=jax.random.key(0))
    >>> float(success_against_queries(result, within=0.5).success[-1])
    1.0
    """
    result = mark_incorrect(result, result.rejected)
    distance, passes = np.asarray(result.distance), np.asarray(result.forward_passes)
    spent = np.sort(passes[np.asarray(result.broken) & (distance <= np.float32(within))])
    queries = np.unique(np.append(spent, [1, passes.max()]))
    return QueryCurve(queries, np.searchsorted(spent, queries, "right") / max(1, sum(distance > 0)))


def accuracy_curve(
    attack: Attack,
    result: Result,
    model: Classifier,
    images: Any,
    labels: Any,
    points: int,
    *,
    indices: np.ndarray,
    targets: Any = None,
    **settings: Any,
) -> tuple[Curve, np.ndarray]:
    """The curve, and the distance of each image's closest example, from which it is computed.

    A minimum-norm attack gives the whole curve. One with a radius is run at `points` radii. Those
    go from the largest down, on the images broken so far, so each image fails only once.
    `settings` go to `run`.
    """
    result = mark_incorrect(result, result.rejected)
    nearest, active = result.distance.copy(), result.broken
    fixed = "eps" not in vars(attack) and not isinstance(type(attack).eps, property)
    if attack.eps is None or fixed:
        return accuracy_against_radius(nearest), nearest
    radii = np.linspace(0, attack.eps, points + 1)
    limits = [0, *(NORMS[attack.norm].allowance(radius, images[0].size) for radius in radii[1:])]
    for radius, limit in zip(radii[-2:0:-1], limits[-2:0:-1], strict=True):
        if len(rows := np.flatnonzero(active & (nearest > limit))):
            problem = model, spool.gather(images, rows), labels[rows]
            settings["targets"] = None if targets is None else targets[rows]
            found = run(attack.replace(eps=radius), *problem, indices=indices[rows], **settings)
            # A random model may misclassify the clean image in this run only.
            distance = np.where(found.broken, found.distance, radius)
            nearest[rows[found.success]], active[rows] = distance[found.success], found.success
    return Curve(radii, np.array([np.mean(nearest > limit) for limit in limits])), nearest


def query_curve(
    attack: Attack,
    result: Result,
    model: Classifier,
    images: Any,
    labels: Any,
    within: float,
    **settings: Any,
) -> QueryCurve:
    """`success_against_queries`, from a second run if the first did not stop at its successes."""
    ways = {"stop_early": True, "good_enough": within}
    if not attack.stop_early and (way := next(filter(vars(attack).__contains__, ways), None)):
        stopped = run(attack.replace(**{way: ways[way]}), model, images, labels, **settings)
        result = mark_incorrect(stopped, result.distance == 0)
    return success_against_queries(result, NORMS[attack.norm].allowance(within, images[0].size))
