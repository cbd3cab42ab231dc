"""Each detector's score against a calculation in NumPy, SciPy or scikit-learn."""

import functools

import jax
import numpy as np
import pytest
from flax import linen
from scipy import ndimage, spatial, special, stats
from sklearn import (
    covariance,
    decomposition,
    gaussian_process,
    linear_model,
    neighbors,
    preprocessing,
    svm,
)

import advjax
from advjax import detectors
from advjax.core.dropout import with_dropout
from advjax.detectors.denoising.adaptive_denoising import denoised
from advjax.detectors.generative.ganomaly import Redrawer
from advjax.detectors.parts.looks import look_at, looks_at
from advjax.detectors.parts.networks import ConvNet, Generator
from advjax.detectors.parts.store import Store
from tests.detectors.catalogue import CATALOGUE, CLASSES, STROKES, fitted, fresh, lessons, problem
from tests.problems import KEY, affine, linear_problem

pytestmark = pytest.mark.xdist_group("detectors")
close = functools.partial(np.testing.assert_allclose, rtol=2e-3, atol=2e-3)
redraw = jax.jit(Redrawer(2, 8).apply)


def probes():
    """Clean images, attacked ones, and some at the boundary."""
    return np.concatenate(
        [problem()[2][0][:8] / np.float32(255), lessons("large")[:4], lessons("close")[:4]]
    )


@functools.cache
def scores(name):
    return fitted(name).score(probes(), key=KEY)


def convolved(x, layer, stride=1, pad=(1, 1)):
    size = layer["kernel"].shape[:2]
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), pad, pad, (0, 0)]), size, (1, 2)
    )
    return (
        np.einsum("nhwcij,ijco->nhwo", windows[:, ::stride, ::stride], layer["kernel"])
        + layer["bias"]
    )


def dense(x, layer):
    return x @ layer["kernel"] + layer.get("bias", 0)


def gelu(x):
    return x * stats.norm.cdf(x)


def layers(images, model=None):
    """The LeNet by hand: its three hidden layers, and its logits."""
    weights = jax.device_get((model or problem()[0]).params)
    images = np.float64(images) / (255 if images.dtype == np.uint8 else 1)
    first = np.maximum(convolved(images, weights["conv1"], 2), 0)
    second = np.maximum(convolved(first, weights["conv2"], 2), 0)
    hidden = np.maximum(dense(second.reshape(len(images), -1), weights["linear1"]), 0)
    return first, second, hidden, dense(hidden, weights["linear2"])


def pooled(images):
    first, second, hidden, _ = layers(images)
    return first.mean((1, 2)), second.mean((1, 2)), hidden


def predicted():
    return layers(probes())[-1].argmax(axis=1)


def stored(kind):
    """The training images that a supervised detector keeps."""
    return [part[2 * len(lessons(kind)) :] for part in problem()[1]]


def test_layers_are_found_without_names():
    look = jax.vmap(look_at, (None, 0))(problem()[0], probes())
    for found, expected in zip((*look.maps, look.logits), layers(probes()), strict=True):
        close(found, expected)


def test_pca():
    model, images, labels = linear_problem(count=600)
    found = decomposition.PCA(whiten=True).fit(np.float64(images[:500]).reshape(500, -1))
    tail = found.transform(np.float64(images[500:]).reshape(100, -1))[:, -22:]
    own = detectors.PCA().fit(model, images[:500], labels[:500], key=KEY)
    whitened = np.asarray(own.tail(images[500:].reshape(100, -1)))
    close(np.abs(whitened), np.abs(tail[:, ::-1]))  # A component's sign is arbitrary.
    close(own.score(images[500:]), np.log(whitened.var(axis=1)))


def test_softmax_keeps_the_order_of_saturated_outputs():
    close(
        np.exp(scores("Softmax")), stats.entropy(special.softmax(layers(probes())[-1], 1), axis=1)
    )
    model, (images, labels), _ = problem()
    sharp = advjax.Classifier.from_fn(lambda model, x: 1000 * model(x), model)
    found = detectors.Softmax().fit(sharp, images, labels, key=KEY).score(probes())
    assert len(np.unique(found)) == 16


def test_activation_knn():
    project, (images, labels) = fitted("ActivationKNN").projection, problem()[1]
    points = np.asarray(project(pooled(images)[-1]))
    assert np.cov(points.T).diagonal()[:3] == pytest.approx(1, abs=0.01)
    vote = neighbors.KNeighborsClassifier(50, weights=lambda d: d**-2.0).fit(points, labels)
    shares = vote.predict_proba(np.asarray(project(pooled(probes())[-1])))
    close(scores("ActivationKNN"), 1 - shares[np.arange(16), predicted()])


def test_feature_squeezing():
    views = probes(), probes().round(), ndimage.median_filter(probes(), (1, 2, 2, 1))
    own, *squeezed = (special.softmax(layers(view)[-1], 1) for view in views)
    close(scores("FeatureSqueezing"), np.abs(squeezed - own).sum(axis=2).max(axis=0))


def test_magnet():
    def sigmoid(x, weights, number):
        return special.expit(convolved(4 * (x - 0.5), weights["params"][f"Conv_{number}"]))

    magnet, x = fitted("MagNet"), probes()
    first, second = jax.device_get(magnet.weights)
    inner = sigmoid(x, first, 0).reshape(16, 7, 2, 7, 2, 3).mean((2, 4))
    inner = np.kron(sigmoid(sigmoid(inner, first, 1), first, 2), np.ones((1, 2, 2, 1)))
    reformed = sigmoid(sigmoid(inner, first, 3), first, 4)
    plain = sigmoid(sigmoid(sigmoid(x, second, 0), second, 1), second, 2)
    errors = np.square(x - reformed).mean((1, 2, 3)), np.abs(x - plain).mean((1, 2, 3))
    ranks = [rank(np.float32(error)) for rank, error in zip(magnet.ranks, errors, strict=True)]
    close(scores("MagNet"), np.max(ranks, axis=0), atol=0.01)
    close(jax.jit(lambda model: model(x))(detectors.reformed(magnet)), layers(reformed)[-1])
    np.testing.assert_array_equal(magnet.answers(x), layers(reformed)[-1].argmax(axis=1))


def test_magnets_divergence_for_colour_is_jensen_shannons():
    model, images, labels = advjax.models.toy_problem(60)
    magnet = detectors.MagNet(steps=5).fit(model, images, labels, key=KEY)
    both = model(np.stack([images[0], magnet.reform(images[0], None)]))
    expected = [
        spatial.distance.jensenshannon(*special.softmax(both / t, 1)) ** 2 for t in (10, 40)
    ]
    found = jax.jit(lambda x: magnet.members(look_at(model, x)))(images[0])[1:]
    close(found, expected, rtol=0.05, atol=1e-7)


@pytest.mark.parametrize(("values", "width"), [(8, 128), (24, 64), (256, 43)])
def test_adaptive_denoising_picks_its_filter_by_entropy(values, width):
    image = np.random.default_rng(0).integers(0, values, (16, 16, 3)) * (256 // values)
    expected = np.float64(image // width * width)
    if width == 43:
        cross = np.zeros((7, 7, 1))
        cross[3] = cross[:, 3] = 1 / 13
        smooth = ndimage.convolve(expected, cross)
        nearer = np.abs(smooth - image) < np.abs(expected - image) - 1e-9
        expected[3:-3, 3:-3] = np.where(nearer, smooth, expected)[3:-3, 3:-3]
    close(255 * jax.jit(denoised)(np.float32(image / 255)), expected)


def test_adaptive_denoising_is_positive_when_the_class_changes():
    after = layers(np.asarray(jax.jit(jax.vmap(denoised))(probes())))[-1].argmax(axis=1)
    np.testing.assert_array_equal(scores("AdaptiveDenoising") > 0, after != predicted())


def test_defense_gan_descends_with_momentum_and_keeps_the_best_start():
    # The search needs no good generator.
    detector = CATALOGUE["DefenseGAN"][0].replace(steps=2, latent_learning_rate=10)
    gan, image = detector.fit(problem()[0], *problem()[1], key=KEY), probes()[0]

    @jax.jit
    @jax.value_and_grad
    def error(z):
        return ((Generator(4, (14, 14, 1)).apply(gan.generator, z[None]) - image) ** 2).mean()

    ends = []
    for z in np.array(jax.random.normal(KEY, (2, 8))) / np.float32(8**0.5):
        velocity = 0
        for _ in range(15):
            velocity = 0.7 * velocity + np.asarray(error(z)[1])
            z = z - 10 * velocity
        ends.append(error(z)[0])
    assert np.ptp(ends) > 1e-4 * min(ends)
    close(gan.score(image[None], key=KEY)[0], min(ends), rtol=2e-5, atol=0)


def test_ganomaly():
    z, drawn, again = redraw(fitted("GANomaly").weights, probes())
    close(scores("GANomaly"), np.square(z - again).mean(axis=1))
    blank = np.abs(probes()[:8]).mean()
    assert np.abs(drawn - probes())[:8].mean() < blank


def test_ganomaly_in_l1():
    detector = detectors.GANomaly(steps=1, batch_size=2, width=2, latent=8, norm="l1")
    own = detector.fit(problem()[0], *problem()[1], key=KEY)
    z, _, again = redraw(own.weights, probes())
    close(own.score(probes()), np.abs(z - again).mean(axis=1), atol=0)


def test_i_defender():
    own = jax.device_get(fitted("IDefender"))
    points, expected = np.asarray(own.projection(pooled(probes())[-1])), []
    for point, label in zip(points, predicted(), strict=True):
        used = own.constants[label] > -1e29
        means, factors = own.means[label][used], np.float64(own.factors[label][used])
        weights = np.exp(own.constants[label][used]) * (2 * np.pi) ** 4 / np.linalg.det(factors)
        assert weights.sum() == pytest.approx(1, abs=1e-3)
        parts = zip(means, np.linalg.inv(factors @ factors.swapaxes(1, 2)), strict=True)
        logs = [stats.multivariate_normal(*part).logpdf(point) for part in parts]
        expected.append(-special.logsumexp(logs, b=weights) - own.offsets[label])
    close(scores("IDefender"), expected)


def test_taboo_trap():
    def peaks(*arguments):
        return np.array([h.reshape(len(h), -1).max(axis=1) for h in layers(*arguments)[:3]]).T

    images, trap = problem()[1][0], fitted("TabooTrap")
    limits = np.percentile(peaks(images), 1, axis=0)
    close(scores("TabooTrap"), (peaks(probes(), trap.model) / limits - 1).max(axis=1))
    assert (peaks(images, trap.model) / peaks(images)).mean() < 0.8


def redrawing_errors(own):
    weights = jax.device_get(own.decoder["params"])
    inner, outer = weights["Perceptron_0"].values()
    code = dense(np.hstack(layers(probes(), own.model)[-2:]) / 4, weights["Dense_0"])
    return probes().reshape(16, -1) - special.expit(dense(gelu(dense(code, inner)), outer))


def test_logit_reconstruction():
    own = fitted("LogitReconstruction")
    close(scores("LogitReconstruction"), np.abs(redrawing_errors(own)).mean(axis=1))
    assert not np.allclose(layers(probes(), own.model)[-1], layers(probes())[-1], atol=1e-3)


def test_logit_reconstruction_with_signed_errors():
    detector = detectors.LogitReconstruction(steps=1, retrain=False, signed=True)
    own = detector.fit(problem()[0], *problem()[1], key=KEY)
    close(own.score(probes()), redrawing_errors(own).mean(axis=1))


def test_kernel_density():
    (images, labels), width = problem()[1], fitted("KernelDensity").bandwidth
    squares = spatial.distance.cdist(pooled(probes())[-1], pooled(images)[-1], "sqeuclidean")
    own = labels == predicted()[:, None]
    expected = -special.logsumexp(-squares / (2 * width**2), axis=1, b=own / own.sum(1)[:, None])
    close(scores("KernelDensity"), expected, atol=0.01)


def test_bayesian_uncertainty():
    weights, hidden = jax.device_get(problem()[0].params["linear2"]), pooled(probes())[-1]
    masks = np.random.default_rng(0).random((4000, 1, 16)) > 0.25
    expected = special.softmax(dense(hidden * masks / 0.75, weights), axis=2).var(0).mean(1)
    found = fitted("BayesianUncertainty").replace(passes=2000).score(probes(), key=KEY)
    close(found, expected, rtol=0.15)


def test_dropout_is_switched_on_in_linen_but_batch_norm_is_not():
    class Network(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            x = linen.BatchNorm(not train)(x.reshape(len(x), -1))
            return linen.Dropout(0.5, deterministic=not train)(x)

    ones = np.ones((1, 8, 8, 1), np.float32)
    model = advjax.Classifier.from_flax(Network(), Network().init(KEY, ones, False), train=False)
    close(np.unique(with_dropout(model)(ones, key=KEY)), [0, 2])


def test_lid():
    def dimensions(references, skipped=0):
        pairs = zip(layers(probes()), layers(references), strict=True)
        distances = [
            spatial.distance.cdist(*(x.reshape(len(x), -1) for x in pair)) for pair in pairs
        ]
        nearest = np.sort(distances, axis=2)[..., skipped : skipped + 20]
        return (-20 / np.log(nearest / nearest[..., -1:]).sum(axis=2)).T

    images, lid = stored("large")[0], fitted("LID")
    expected = dimensions(images[np.linspace(0, len(images) - 1, 100, dtype=int)])
    close(lid.features_of(probes()), expected, rtol=0.01)
    close(lid.published_features(probes(), images[:50]), dimensions(images[:50], 1), rtol=0.01)

    sides = problem()[1][0][: len(lessons("large"))] / np.float32(255), lessons("large")
    features = np.concatenate([lid.features_of(side) for side in sides], dtype=float)
    standard = preprocessing.StandardScaler().fit(features).transform
    head = linear_model.LogisticRegression().fit(
        standard(features), np.arange(len(features)) >= len(sides[0])
    )
    close(scores("LID"), head.decision_function(standard(expected)), atol=0.05)


def test_nnif():
    (images, labels), nnif = stored("close"), fitted("NNIF")

    def inputs(images):
        return np.column_stack([nnif.projection(pooled(images)[-1]), np.ones(len(images))])

    def gradients(images, labels):
        errors = special.softmax(layers(images)[-1], 1) - np.eye(CLASSES)[labels]
        return np.stack([np.kron(*pair) for pair in zip(errors, inputs(images), strict=True)])

    shares = special.softmax(layers(images)[-1], 1)
    terms = (
        np.kron(np.diag(p) - np.outer(p, p), np.outer(h, h))
        for p, h in zip(shares, inputs(images), strict=True)
    )
    hessian = sum(terms) / len(images)
    hessian += 0.01 * hessian.diagonal().mean() * np.eye(len(hessian))
    order = np.argsort(
        gradients(probes(), predicted()) @ np.linalg.solve(hessian, gradients(images, labels).T)
    )
    expected = []
    for layer in (0, 2):
        distances = spatial.distance.cdist(pooled(probes())[layer], pooled(images)[layer])
        for values in (distances.argsort().argsort() / len(images), distances):
            expected += [
                np.take_along_axis(values, rows, 1).mean(1)
                for rows in (order[:, -20:], order[:, :20])
            ]
    close(nnif.features_of(probes()), np.array(expected).T, rtol=0.02, atol=0.01)


def test_gaussian_process():
    own, kernels = fitted("GaussianProcess"), gaussian_process.kernels
    kernel = kernels.ConstantKernel(own.variance) * kernels.Matern(own.length, nu=0.5)
    process = gaussian_process.GaussianProcessClassifier(kernel, optimizer=None)
    process.fit(np.float64(own.points), np.arange(100) >= 50)
    expected = process.predict_proba(special.softmax(layers(probes())[-1], 1))[:, 1]
    close(special.expit(scores("GaussianProcess")), expected, atol=0.02)


def test_extra_class():
    own = fitted("ExtraClass")
    *_, hidden, logits = layers(probes(), own.model)
    extra = hidden @ np.asarray(own.head[0]) + float(own.head[1])
    close(scores("ExtraClass"), extra - logits.max(axis=1))
    assert (scores("ExtraClass") > 0)[:12].tolist() == [False] * 8 + [True] * 4


def test_binary_classifier_sees_only_eight_bits():
    weights = jax.device_get(fitted("BinaryClassifier").weights["params"])
    x = convolved(4 * ((255 * probes()).round() / 255 - 0.5), weights["Conv_0"])
    x = np.maximum(x.reshape(16, 7, 2, 7, 2, 4).max((2, 4)), 0).reshape(16, -1)
    close(
        scores("BinaryClassifier"),
        dense(np.maximum(dense(x, weights["Dense_0"]), 0), weights["Dense_1"])[:, 0],
    )


def test_gat():
    gat = fitted("GAT")
    evidence = jax.jit(jax.vmap(ConvNet((), 16).apply, (0, None)))(gat.weights, probes())[..., 0].T
    close(scores("GAT"), -evidence[np.arange(16), predicted()])
    np.testing.assert_array_equal(evidence.argmax(axis=1)[:8], problem()[2][1][:8])
    close(gat.replace(generative=True).score(probes()), -evidence.max(axis=1))


def test_subnetwork():
    own = jax.device_get(fitted("Subnetwork"))
    weights, x = own.weights["params"], (layers(probes())[1] - own.mean) / own.deviation
    x = np.maximum(convolved(x, weights["Conv_0"]), 0)
    x = np.maximum(convolved(x, weights["Conv_1"], 2), 0)
    x = np.maximum(convolved(x, weights["Conv_2"], 2, (0, 0)), 0)
    close(scores("Subnetwork"), dense(x.mean((1, 2)), weights["Dense_0"])[:, 0])


def test_safety_net():
    own, fooling = fitted("SafetyNet"), lessons("close")
    sides = problem()[1][0][: len(fooling)] / np.float32(255), fooling, probes()
    clean, attacked, tested = (looks_at(own.model, images).pooled[-1] for images in sides)
    cuts = np.float32(np.quantile(clean, [0.25, 0.5, 0.75], axis=0))

    def codes(rows):
        return np.array(
            [np.digitize(x, edges, right=True) for x, edges in zip(rows.T, cuts.T, strict=True)]
        ).T

    machine = svm.SVC(gamma=own.gamma, C=float(np.abs(own.pulls).max()))
    machine.fit(codes(np.vstack([clean, attacked])), np.arange(2 * len(clean)) >= len(clean))
    close(scores("SafetyNet"), machine.decision_function(codes(tested)), atol=0.01)


def test_feature_distance():
    (images, labels), own, steps = stored("close"), jax.device_get(fitted("FeatureDistance")), []
    for layer, tested in zip(pooled(images), pooled(probes()), strict=True):
        groups = [layer[labels == label] for label in range(CLASSES)]
        medoids = [g[spatial.distance.cdist(g, g).sum(axis=1).argmin()] for g in groups]
        steps.append(1 - spatial.distance.cdist(tested, medoids, "cosine"))
    cell, hidden, memory = own.weights["params"]["OptimizedLSTMCell_0"], np.zeros((16, 8)), 0
    for step, mean, deviation in zip(steps, own.mean, own.deviation, strict=True):
        i, f, g, o = (
            dense((step - mean) / deviation, cell[f"i{n}"]) + dense(hidden, cell[f"h{n}"])
            for n in "ifgo"
        )
        memory = special.expit(f) * memory + special.expit(i) * np.tanh(g)
        hidden = special.expit(o) * np.tanh(memory)
    close(scores("FeatureDistance"), dense(hidden, own.weights["params"]["Dense_0"])[:, 0])


def test_mahalanobis():
    (images, labels), expected = stored("large"), []
    for layer, tested in zip(pooled(images), pooled(probes()), strict=True):
        means = np.array([layer[labels == label].mean(axis=0) for label in range(CLASSES)])
        shared = covariance.empirical_covariance(layer - means[labels], assume_centered=True)
        inverse = np.linalg.inv(shared + 1e-4 * shared.diagonal().mean() * np.eye(len(shared)))
        expected.append(
            spatial.distance.cdist(tested, means, "mahalanobis", VI=inverse).min(axis=1) ** 2
        )
    plain = fitted("Mahalanobis").features_of(probes())
    close(plain, np.array(expected).T, rtol=0.01)
    assert np.mean(fitted("Mahalanobis").replace(nudge=0.001).features_of(probes()) < plain) > 0.95


@pytest.mark.slow
def test_an_ensemble_votes_or_weighs_ranks():
    model, (images, labels), _ = problem()
    members, held = [detectors.Softmax(), detectors.KernelDensity()], len(images) // 4

    def fit(detector, start=0):
        return detector.fit(model, images[start:], labels[start:], key=KEY)

    alone = [fit(member, held) for member in members]
    tested = probes()[:8]
    ranks = np.array(
        [stats.percentileofscore(m.score(images[:held]), m.score(tested)) / 100 for m in alone]
    )
    weighted = fit(detectors.Ensemble(members=members, weights=[3, 1])).score(tested)
    close(weighted, np.average(ranks, 0, [3, 1]), atol=0.03)
    both = fit(detectors.Ensemble(members=members, combine="vote", votes=2)).score(tested)
    close(both, ranks.min(axis=0), atol=0.03)


def test_mmd_is_the_unbiased_statistic_and_its_p_value_is_uniform():
    images, test = problem()[2][0] / np.float32(255), detectors.MMD(permutations=99).test
    distances = spatial.distance.pdist(images[:30].reshape(30, -1))
    kernel = spatial.distance.squareform(np.exp(-(distances**2) / (2 * np.median(distances) ** 2)))
    expected = (
        kernel[:20, :20].sum() / 380 + kernel[20:, 20:].sum() / 90 - 2 * kernel[:20, 20:].mean()
    )
    close(test(images[:20], images[20:30], key=KEY).statistic, expected, atol=1e-5)
    draws = (np.random.default_rng(seed).permutation(images) for seed in range(100))
    values = [float(test(x[:20], x[20:30], key=KEY).p_value) for x in draws]
    assert stats.kstest(values, "uniform").pvalue > 0.01
    assert test(images[:20], lessons("large")[:10], key=KEY).p_value < 0.05


def test_unmask_repairs_images_composed_of_real_digits():
    """A class is a set of digits, each in a quarter of its own. The classifier reads only one."""
    table = np.array([[1, 1, 0, 0], [0, 1, 1, 0], [0, 0, 1, 1], [1, 0, 0, 1]])
    (digits, values), rng = problem()[1], np.random.default_rng(0)
    labels = np.arange(400) % 4
    quarters = np.stack([rng.choice(digits[values == part], 400) for part in range(4)], axis=1)
    quarters = quarters * table[labels][..., None, None, None].astype(np.uint8)
    images = quarters.reshape(400, 2, 2, 14, 14, 1).swapaxes(2, 3).reshape(400, 28, 28, 1)
    images[np.arange(400), 0, labels] = 20
    model = advjax.Classifier.from_fn(lambda _, x: 100 * x[:, 0, :4, 0])
    detector = detectors.UnMask(steps=100, batch_size=16, learning_rate=0.01, widths=(4,))
    own = detector.fit(model, images[:300], labels[:300], key=KEY, parts=table[labels[:300]])
    np.testing.assert_array_equal(own.class_parts, table)

    fooling, labels = images[300:].copy(), labels[300:]
    fooling[np.arange(100), 0, (labels + 1) % 4] = 30
    close(own.score(images[300:]), 0)
    close(own.score(fooling), spatial.distance.jaccard(*table[:2]))
    np.testing.assert_array_equal(own.repair(fooling), labels)
    assert fitted("UnMask").class_parts.tolist() == STROKES.tolist()


def test_unmask_takes_a_predictor_of_ones_own():
    model, images, labels = linear_problem(count=32)
    predictor, table = linear_problem(classes=7, seed=1)[0], STROKES.astype(bool)
    own = detectors.UnMask(predictor=predictor, class_parts=table).fit(
        model, images, labels, key=KEY
    )
    distances = spatial.distance.cdist(affine(predictor.params, images) > 0, table, "jaccard")
    close(own.score(images), distances[np.arange(32), labels])
    assert len(np.unique(distances)) > 5


@pytest.mark.parametrize("count", [5, 4100])
def test_a_store_is_searched_in_chunks(count):
    rng = np.random.default_rng(count)
    points, query = np.float32(rng.normal(size=(count, 3))), np.float32(rng.normal(size=3))
    squares, store = np.square(points - query).sum(axis=1), Store.of(points)
    assert store.labels.shape[1] <= 2048
    rows, found = jax.jit(lambda store: store.nearest(query, 5))(store)
    np.testing.assert_array_equal(rows, np.argsort(squares)[:5])
    close(found, np.sort(squares)[:5])
    close(jax.jit(Store.log_kernel_sum)(store, query, 1.0), special.logsumexp(-squares / 2))


@pytest.mark.slow
def test_the_other_forms_of_a_score():
    shares = special.softmax(layers(probes())[-1], 1).max(axis=1)
    odds = fitted("Softmax").replace(statistic="max").score(probes())
    close(special.expit(odds), 1 - shares)

    own, (images, labels) = fitted("ActivationKNN"), problem()[1]
    points = (np.asarray(own.projection(pooled(x)[-1])) for x in (probes(), images))
    differs = labels[spatial.distance.cdist(*points).argsort()[:, :50]] != predicted()[:, None]
    for name, weights in {"uniform": np.ones(50), "rank": 1 / np.arange(1, 51)}.items():
        close(own.replace(weights=name).score(probes()), np.average(differs, 1, weights))


@pytest.mark.slow
@pytest.mark.parametrize(
    "detector",
    [
        detectors.FeatureDistance(steps=100, pivot="centroid", metric="euclidean", reader="mlp"),
        detectors.SafetyNet(levels=2, layer=-1),
        detectors.Subnetwork(steps=200, batch_size=8, learning_rate=0.01, width=4, dynamic=False),
        detectors.LogitReconstruction(steps=200, batch_size=16, retrain=False, judged=True),
    ],
    ids=lambda detector: type(detector).__name__,
)
def test_the_other_forms_of_a_detector_catch_fresh_attacks(detector):
    model, train, (images, _) = problem()
    own = detector.fit(model, *train, key=KEY, adversarial=lessons("large"))
    assert detectors.auroc(own.score(images), own.score(fresh("large"))) > 0.7
