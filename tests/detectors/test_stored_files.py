"""A stored detector that lacks the newer fields keeps its scores, and so its threshold."""

import numpy as np
import pytest
from scipy import spatial

from advjax.detectors.parts.looks import Look
from advjax.models.unpacking import Unpacker

POINTS = np.float32(np.random.default_rng(0).normal(1, 1, (5, 3)))


def unpack_fields(class_name, fields, **arrays):
    return Unpacker(arrays, "file").unpack({"class": f"detectors:{class_name}", "fields": fields})


@pytest.mark.parametrize("scale", [1, 1e-6])
def test_lid_keeps_its_origin_and_its_absolute_floor(scale):
    query, points = np.split(POINTS * np.float32(scale), [1])
    arrays = {"points": points, "labels": np.zeros(4, np.int32), "lengths": (points**2).sum(1)}
    store = {"class": "detectors:Store", "fields": {name: {"array": name} for name in arrays}}
    fields = {"model": None, "references": {"tuple": [store]}, "neighbours": 4}
    lid = unpack_fields("FittedLID", fields, **{name: x[None] for name, x in arrays.items()})
    lid = lid.replace(references=2 * lid.references)  # For one hidden layer and the logits.
    distances = np.sqrt(np.square(np.float64(points) - query).sum(axis=1) + 1e-12)
    expected = 1 / np.log(distances.max() / distances).mean()
    np.testing.assert_allclose(lid.features(Look(query[0], (), (query,))), expected, rtol=1e-4)


@pytest.mark.parametrize("scale", [1, 1e-6, 0])
@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_feature_distance_keeps_its_units(metric, scale):
    query, pivots = POINTS[:1] * np.float32(scale), POINTS[1:]
    fields = {"model": None, "pivots": {"tuple": [{"array": "pivots"}]}, "metric": metric}
    fields |= {"mean": 0.5, "deviation": 2.0, "reader": "mlp", "hidden": 2}
    own = unpack_fields("FittedFeatureDistance", fields, pivots=pivots)
    expected = spatial.distance.cdist(query, pivots)
    if metric == "cosine":
        norms = np.sqrt(np.square(query).sum() + 1e-12) * np.linalg.norm(pivots, axis=1)
        expected = query @ pivots.T / norms
    actual = own.sequence(Look(None, (query[0],)))
    np.testing.assert_allclose(actual, (expected - 0.5) / 2, atol=1e-5)
