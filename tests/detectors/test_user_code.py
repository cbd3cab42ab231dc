"""Detectors and models that call the user's functions."""

import jax.numpy as jnp
import numpy as np

import advjax
from advjax import detectors, models
from advjax.core.frozen import static
from advjax.detectors.parts.looks import looks_at, shared_looks
from tests.problems import KEY

MODEL, IMAGES, LABELS = models.toy_problem(6)


class FunctionDetector(detectors.FittedDetector):
    function: object = static()

    def measure(self, look, key):
        return self.function(look.image)


def test_a_changed_closure_changes_the_scores_and_the_guard():
    def compute_score(image):
        return sign * image.mean()

    for sign in (1, -1):
        own = FunctionDetector(model=MODEL, function=compute_score, threshold=0)
        np.testing.assert_allclose(own.score(IMAGES), sign * IMAGES.mean((1, 2, 3)), rtol=1e-5)
        expected = np.where(sign > 0, 3, LABELS)
        np.testing.assert_array_equal(advjax.predict(detectors.guard(own), IMAGES), expected)


def test_unmask_follows_a_predictor_that_is_wrapped_again():
    def predict_parts(weights, images):
        return jnp.roll(images.mean(axis=(1, 2)) - 0.45, shift, axis=1) @ weights

    for shift in (0, 1):
        predictor = advjax.Classifier.from_fn(predict_parts, np.eye(3, dtype=np.float32))
        detector = detectors.UnMask(predictor=predictor, class_parts=np.eye(3))
        assert detector.fit(MODEL, IMAGES, LABELS, key=KEY).score(IMAGES).tolist() == [shift] * 6


def test_models_that_differ_only_in_a_stage_share_no_activations():
    with shared_looks({}):
        for stage in (jnp.square, jnp.sqrt):
            model = advjax.preprocessed(MODEL, stage)
            np.testing.assert_allclose(looks_at(model, IMAGES).logits, model(IMAGES), rtol=1e-5)


def test_a_nan_score_is_flagged_and_rejected():
    def compute_score(image):
        return jnp.log(image[..., 0].mean() - 0.45)  # NaN unless the image is red.

    own = FunctionDetector(model=MODEL, function=compute_score, threshold=0)
    np.testing.assert_array_equal(own.flag(IMAGES), LABELS != 0)
    logits = detectors.guard(own)(IMAGES)
    assert np.isfinite(logits).all()
    np.testing.assert_array_equal(logits.argmax(axis=1), np.where(LABELS == 0, 0, 3))
