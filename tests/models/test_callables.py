import os
import subprocess
import sys
import threading
import time

import jax
import numpy as np
import pytest
from scipy import special

import advjax
from advjax import Classifier, InputError, attacks, models
from advjax.core.files import fingerprint, fingerprint_call
from tests.problems import KEY, affine, boundary_distances, linear_problem

MODEL, IMAGES, LABELS = linear_problem()
PARAMS = jax.device_get(MODEL.params)


def scores(batch):
    assert type(batch) is np.ndarray and batch.dtype == np.float32
    assert batch.shape[1:] == IMAGES.shape[1:] and batch.flags.c_contiguous
    return affine(PARAMS, batch)


def labels(batch):
    return scores(batch).argmax(axis=1)


def test_it_gets_normalised_images_in_its_own_layout_and_batch_size():
    def fixed(batch):
        assert batch.shape == (3, 3, 6, 8) and batch.flags.c_contiguous and batch.flags.writeable
        return special.softmax(affine(PARAMS, batch.transpose(0, 2, 3, 1)) / 9, axis=1)

    model = Classifier.from_callable(
        fixed, channels_first=True, batch_size=3, mean=0.1, std=0.5, outputs="probabilities"
    )
    expected = special.log_softmax(affine(PARAMS, (IMAGES - 0.1) / 0.5) / 9, axis=1)
    np.testing.assert_allclose(model(IMAGES), expected, atol=1e-5)


def test_vmaps_make_one_flat_batch():
    sizes = []
    model = Classifier.from_callable(lambda batch: sizes.append(len(batch)) or scores(batch))
    logits = jax.jit(jax.vmap(jax.vmap(model)))(IMAGES.reshape(2, 2, 2, *IMAGES.shape[1:]))
    np.testing.assert_array_equal(logits.reshape(8, -1), scores(IMAGES))
    assert sizes == [2, 8]


def test_threads_take_turns():
    inside, overlaps = [], []

    def unsafe(batch):
        inside.append(None)
        time.sleep(0.02)
        overlaps.append(len(inside) > 1)
        inside.pop()
        return scores(batch)

    wrappers = [Classifier.from_callable(unsafe) for _ in range(3)]
    threads = [threading.Thread(target=lambda m=m: np.asarray(m(IMAGES))) for m in wrappers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert overlaps == [False] * 6


def test_the_callback_for_accelerators_gives_the_same(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    logits = jax.vmap(Classifier.from_callable(scores))(IMAGES[:, None])
    np.testing.assert_array_equal(logits[:, 0], scores(IMAGES))


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_large_images_do_not_hang_on_one_core():
    program = """
import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import advjax, jax, numpy as np
model = advjax.Classifier.from_callable(lambda batch: batch.mean(axis=(1, 2)))
images = np.random.default_rng(0).random((8, 224, 224, 3), np.float32)
advjax.attacks.Square(eps=0.1, queries=9)(model, images, [0] * 8, key=jax.random.key(0))
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_square_finds_what_it_finds_in_jax():
    attack = attacks.Square(eps=0.02, queries=200)
    ours = attack(models.load_callable(f"{__name__}:scores"), IMAGES, LABELS, key=KEY)
    theirs = attack(MODEL, IMAGES, LABELS, key=KEY)
    assert theirs.success.any()
    np.testing.assert_array_equal(ours.images, theirs.images)
    np.testing.assert_array_equal(ours.forward_passes, theirs.forward_passes)


def test_labels_are_enough_for_transfer():
    victim = Classifier.from_callable(labels, 4, outputs="labels")
    result = attacks.Transfer(source=MODEL, attack=attacks.FGSM(eps=0.1))(victim, IMAGES, LABELS)
    assert result.success.all() and (labels(np.asarray(result.images)) != LABELS).all()
    with pytest.raises(InputError, match="shows only its labels"):
        attacks.Square(eps=0.1)(victim, IMAGES, LABELS, key=KEY)


@pytest.mark.slow
def test_label_attacks_find_what_they_find_in_jax():
    victims = Classifier.from_callable(labels, 4, outputs="labels"), MODEL
    attack = attacks.HopSkipJump(queries=2000)
    ours, theirs = (attack(victim, IMAGES, LABELS, key=KEY) for victim in victims)
    assert ours.success.all()
    np.testing.assert_allclose(ours.distance, theirs.distance, rtol=0.05)
    substitute = attacks.Substitute(eps=0.1, rounds=2, epochs=2)
    ours, theirs = (
        substitute.fit(victim, IMAGES, key=KEY)(victim, IMAGES, LABELS, key=KEY)
        for victim in victims
    )
    np.testing.assert_array_equal(ours.images, theirs.images)


@pytest.mark.slow
@pytest.mark.parametrize(("function", "outputs"), [(scores, "logits"), (labels, "labels")])
def test_a_verdict_uses_queries_and_does_not_trust_them(function, outputs):
    distances = boundary_distances(MODEL, IMAGES, LABELS, "linf").min(axis=1)
    eps, model = float(np.median(distances)), Classifier.from_callable(function, 4, outputs=outputs)
    with pytest.warns(UserWarning, match="FAIL"):
        verdict = advjax.evaluate(model, IMAGES, LABELS, eps=eps)
    assert verdict.robust[distances > eps].all()
    assert not verdict.robust[distances < 0.7 * eps].any()
    assert not verdict.trusted


def test_a_random_callable_is_asked_for_each_draw():
    rng = np.random.default_rng(0)
    model = Classifier.from_callable(lambda x: rng.normal(size=(len(x), 2)), random=True)
    draws = jax.jit(jax.vmap(lambda key: model(IMAGES, key=key)))(jax.random.split(KEY))
    assert (draws[0] != draws[1]).all()


def test_gradients_and_saving_are_refused(tmp_path):
    model = Classifier.from_callable(scores)
    for victim in (model, advjax.ensemble([MODEL, model])):
        with pytest.raises(InputError, match="Use Square"):
            attacks.PGD(eps=0.1)(victim, IMAGES, LABELS, key=KEY)
    with pytest.raises(InputError, match="has no gradient"):
        jax.grad(lambda x: model(x).sum())(IMAGES)
    with pytest.raises(InputError, match="out of reach"):
        models.save(model, tmp_path / "model")


def test_no_checkpoint_is_shared_since_the_weights_cannot_be_seen():
    first, second = Classifier.from_callable(scores), Classifier.from_callable(scores)
    assert fingerprint(first) != fingerprint(second)
    before = fingerprint_call(Classifier.__call__, first, IMAGES)
    assert fingerprint_call(Classifier.__call__, first, IMAGES) != before


def test_a_run_does_not_resume_once_the_callable_has_changed(tmp_path):
    offset = np.zeros(4, np.float32)
    model = Classifier.from_callable(lambda batch: scores(batch) + offset)
    problem = advjax.attacks.Square(eps=1e-4, steps=1), model, IMAGES, labels(IMAGES)
    settings = {"key": jax.random.key(0), "checkpoints": tmp_path}
    assert not advjax.run(*problem, **settings).success.any()
    offset[0] = 1e3
    assert (advjax.run(*problem, **settings).success == (labels(IMAGES) != 0)).all()
    assert (labels(IMAGES) != 0).any()


@pytest.mark.parametrize(
    ("function", "settings", "message"),
    [
        (lambda x: {}["weights"], {}, r"shape \(2, 6, 8, 3\), with KeyError: 'weights'"),
        (labels, {}, 'declare outputs="labels"'),
        (lambda x: [scores(x)], {}, r"returned float32\[1, 2, 4\]"),
        (scores, {"classes": 5}, "classes is 5"),
        (labels, {"outputs": "labels"}, "classes is None"),
        (lambda x: labels(x) + 4, {"classes": 4, "outputs": "labels"}, "from 0 to 3"),
        ("model.onnx", {}, "Expected a function"),
    ],
)
def test_faults_are_named(function, settings, message):
    with pytest.raises(InputError, match=message):
        advjax.predict(Classifier.from_callable(function, **settings), IMAGES)


def test_a_later_failure_keeps_its_message():
    def tiring(batch):
        if batch.any():
            raise ConnectionError("quota used up")
        return scores(batch)

    with pytest.raises(Exception, match="ConnectionError: quota used up"):
        advjax.predict(Classifier.from_callable(tiring), IMAGES)
