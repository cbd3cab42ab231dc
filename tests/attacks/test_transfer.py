import jax
import numpy as np
import optax
import pytest
from flax import nnx

import advjax
from advjax import attacks, evaluation, models
from tests.evaluation.thresholds import GUARDED, MODEL, make_images
from tests.problems import KEY, affine, linear_problem, with_params
from tests.training.compiling import nothing_compiled


@pytest.mark.slow
def test_an_ensemble_transfers_better_than_any_of_its_models():
    small = {"channels": (8, 8), "hidden": 32, "downsample": "stride"}
    build = nnx.jit(lambda key: models.LeNet((28, 28, 1), 10, rngs=nnx.Rngs(key), **small))
    train, settings = advjax.data.digits("train"), {"optimizer": optax.adam(3e-3), "epochs": 2}
    keys = jax.random.split(KEY, 4)
    victim, *others = (advjax.training.fit(build(k), *train, key=k, **settings) for k in keys)
    sources = {str(i): model for i, model in enumerate(others)}
    sources |= {name: advjax.ensemble(others, average=name) for name in ("logits", "probabilities")}
    images, labels = (array[::6] for array in advjax.data.digits("test"))
    attack = attacks.MIFGSM(eps=0.1)
    rates = evaluation.transfer_matrix(attack, sources, {"v": victim}, images, labels).rates[:, 0]
    assert rates[3:].min() > rates[:3].max() > 0.1


def test_the_matrix_counts_only_images_that_the_victim_had_right():
    model, images, labels = linear_problem(classes=2, count=16)
    opposed = with_params(model, **jax.tree.map(np.negative, model.params))
    biased = with_params(model, b=np.array([99, 0]))
    sources, victims = {"same": model, "opposed": opposed}, {"a": model, "b": opposed, "c": biased}
    matrix = evaluation.transfer_matrix(attacks.FGSM(eps=0.1), sources, victims, images, labels)
    np.testing.assert_array_equal(matrix.rates, [[1, np.nan, 0], [0, np.nan, 0]])


@pytest.mark.parametrize("targets", [None, np.ones(4, np.int32)])
def test_the_matrix_counts_a_rejection_neither_as_fooled_nor_as_correct(targets):
    # The examples have means 0.55, 0.75, 0.4 and 0.35; the guard accepts [0.1, 0.7].
    images, labels = make_images([0.25, 0.45, 0.12, 0.05])
    victims = {"plain": MODEL, "guarded": GUARDED}
    matrix = evaluation.transfer_matrix(
        attacks.FGSM(eps=0.3), {"source": MODEL}, victims, images, labels, targets=targets
    )
    assert matrix.fooled.tolist() == [[[True, True, False, False], [True, False, False, False]]]
    assert matrix.correct.tolist() == [[True] * 4, [True, True, True, False]]
    assert matrix.rates.tolist() == [[1 / 2, 1 / 3]]


def test_a_substitute_trains_only_on_points_that_a_guard_accepts(monkeypatch):
    trained_on = []

    def record_labels(module, points, labels, **settings):
        trained_on.append(sorted(labels))
        module.eval()
        return advjax.Classifier.from_flax(module)

    def build_network(shape, classes, rngs):
        return models.MLP(shape, classes, hidden=[], rngs=rngs)

    monkeypatch.setattr(advjax.training, "fit", record_labels)
    substitute = attacks.Substitute(eps=0.1, rounds=1, network=build_network)
    assert substitute.fit(GUARDED, make_images([0.05, 0.3, 0.6, 0.9])[0], key=KEY).queries_used == 4
    assert trained_on == [[0, 1]]
    with pytest.raises(advjax.InputError, match="rejects all 4 seed images"):
        substitute.fit(GUARDED, make_images([0.02, 0.05, 0.8, 0.9])[0], key=KEY)


def test_a_substitute_pays_once_for_each_point_and_keeps_to_its_schedule(monkeypatch):
    model, images, _ = linear_problem(count=20)
    asked, predict = [], advjax.predict

    def recorded(victim, points, **settings):
        asked.append(points)
        return predict(victim, points, **settings)

    monkeypatch.setattr("advjax.attacks.transfer.substitute.predict", recorded)
    substitute = attacks.Substitute(
        eps=0.1, epochs=1, seeds=16, rounds=5, doublings=2, reservoir=10
    )
    attack = substitute.fit(model, images, key=KEY)
    assert [len(points) for points in asked] == [16, 16, 32, 10, 10]
    assert len(np.unique(np.concatenate(asked), axis=0)) == attack.queries_used == 84
    steps = np.abs(asked[1][:, None].astype(int) - asked[0]).max(axis=(2, 3, 4)).min(axis=1)
    assert set(steps) <= {25, 26}
    with nothing_compiled():
        substitute.fit(model, images, key=KEY)
    assert substitute.replace(queries=40).fit(model, images, key=KEY).queries_used == 40


@pytest.mark.slow
def test_the_victim_sees_one_point_and_needs_no_gradient():
    source, images, labels = linear_problem()
    victim = advjax.Classifier.from_fn(
        lambda params, x: jax.nn.one_hot(affine(params, x).argmax(1), 4) - 2, source.params
    )
    attack = attacks.Transfer(source=source, attack=attacks.DeepFool())
    result = attack(victim, images, labels)
    assert result.success.all()
    assert (result.forward_passes == 2).all()
    assert not result.backward_passes.any()


def test_mistakes_are_named():
    model, images, labels = linear_problem()
    two_classes = attacks.Transfer(source=linear_problem(2)[0], attack=attacks.FGSM(eps=0.1))
    with pytest.raises(advjax.InputError, match="source has 2 classes, but the victim has 4"):
        two_classes(model, images, labels)
    with pytest.raises(advjax.InputError, match="must learn first"):
        attacks.Substitute(eps=0.1)(model, images, labels)
    with pytest.raises(advjax.InputError, match="fit returns"):
        advjax.run(attacks.Patch(), model, images, labels)


@pytest.mark.slow
def test_a_source_without_gradients_and_an_attack_that_cannot_transfer_both_warn():
    model, images, labels = linear_problem()
    source, attack = advjax.preprocessed(model, jax.lax.stop_gradient), attacks.FGSM(eps=0.3)
    with pytest.warns(UserWarning, match="8 unbroken images.*untested"):
        attacks.Transfer(source=source, attack=attack)(model, images, labels)
    with pytest.warns(UserWarning, match="8 unbroken images.*untested"):
        evaluation.transfer_matrix(attack, {"s": source}, {"v": model}, images, labels)
    with pytest.warns(UserWarning, match="few transfer"):
        evaluation.transfer_matrix(attacks.DeepFool(), {"s": model}, {"v": model}, images, labels)
