import chex
import jax
import numpy as np
import pytest

import advjax
from advjax import Classifier, attacks
from advjax.core.model_checks import fingerprint_model
from advjax.engine import spans
from tests.problems import KEY, affine, linear_problem

MODEL, IMAGES, LABELS = linear_problem(count=101)
ATTACK = attacks.PGD(eps=0.006, steps=5)


def run(attack=ATTACK, model=MODEL, images=IMAGES, **options):
    return advjax.run(attack, model, images, LABELS, **{"key": KEY, "batch_size": 2} | options)


@pytest.mark.slow
def test_many_spans_from_a_memory_map_equal_one_program(tmp_path):
    np.save(tmp_path / "images.npy", IMAGES)
    result = run(images=np.load(tmp_path / "images.npy", mmap_mode="r"))
    expected = jax.jit(lambda x: ATTACK(MODEL, x, LABELS, key=KEY))(IMAGES)
    assert 0 < result.success.mean() < 1
    chex.assert_trees_all_close(result, jax.device_get(expected), atol=1e-6)


def test_an_interrupted_run_resumes(tmp_path, monkeypatch):
    solve, calls, allowed = spans._solve, [], 2

    def limited(*args):
        calls.append(1)
        if len(calls) > allowed:
            raise KeyboardInterrupt
        return solve(*args)

    expected = run()
    monkeypatch.setattr(spans, "_solve", limited)
    monkeypatch.setattr("advjax.core.devices.lanes", lambda: jax.local_devices()[:1])
    with pytest.raises(KeyboardInterrupt):
        run(checkpoints=tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    calls.clear()
    chex.assert_trees_all_equal(run(checkpoints=tmp_path), expected)
    assert len(calls) == len(list(tmp_path.iterdir())) - 2 > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"attack": ATTACK.replace(eps=0.02)},
        {"attack": ATTACK.replace(steps=1)},
        {"key": jax.random.key(1)},
        {"images": IMAGES[::-1]},
        {"targets": (LABELS + 1) % 4},
        {"model": Classifier.from_fn(lambda params, x: affine(params, 1 - x), MODEL.params)},
    ],
)
def test_a_checkpoint_never_answers_another_question(tmp_path, change):
    run(checkpoints=tmp_path)
    chex.assert_trees_all_equal(run(checkpoints=tmp_path, **change), run(**change))


def test_a_damaged_checkpoint_is_computed_again(tmp_path):
    expected = run(checkpoints=tmp_path)
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:100])
    chex.assert_trees_all_equal(run(checkpoints=tmp_path), expected)


def test_a_bad_batch_size_is_named():
    with pytest.raises(advjax.InputError, match="batch_size"):
        run(batch_size=0)


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit])
def test_weights_in_a_closure_tell_models_apart(wrap):
    def name(weights):
        model = Classifier.from_fn(wrap(lambda _, x: x.reshape(len(x), -1) @ weights))
        return fingerprint_model(model, IMAGES.shape[1:])

    weights = jax.numpy.asarray(MODEL.params["w"])
    assert name(weights) == name(weights + 0) != name(-weights)
