"""Model mutation testing."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from advjax.core import losses
from advjax.core.batching import batch_size_for, in_batches, predict
from advjax.core.classifier import Classifier
from advjax.core.devices import map_images
from advjax.core.errors import InputError, check_choice, check_count, check_real
from advjax.core.frozen import static
from advjax.core.inputs import is_traced, to_unit
from advjax.detectors.base import Detector, FittedDetector
from advjax.detectors.parts.looks import Look
from advjax.detectors.parts.material import Material
from advjax.detectors.statistical.mutants import OPERATORS, mutate

_RATES = (0.05, 0.02, 0.005, 0.002, 0.0005)
_ROUND = 32  # Candidates tried at a time.
_CPU_BATCH = 16  # At most, since every mutant runs on the padding too.
_MAX_TRIES_PER_MUTANT = 20
_Z_99 = 2.576
_SURROGATE_MUTANTS = 4


class Verdicts(NamedTuple):
    adversarial: Any
    mutants_used: Any


class FittedMutation(FittedDetector):
    """Mutants are rebuilt from their keys when needed, so memory does not grow with their number.

    Attributes:
        keys: one for each mutant that passed the accuracy filter.
        clean_rate: the upper end of the 99% interval for clean images' mean label change rate.
    """

    keys: jax.Array
    clean_rate: float
    operator: str = static()
    rate: float = static()
    chunk: int = static()

    def mutant(self, index: Any) -> Classifier:
        return self._mutant(self.keys[index])

    def score(self, images: Any, *, key: jax.Array | None = None) -> Any:
        """The label change rate: the share of mutants that disagree with the model."""
        return self._map(_change_rates, images)

    def surrogate(self, look: Look, key: Any) -> jax.Array:
        """The doubt of the model, and of the least sure of its first mutants."""

        def doubt(key: jax.Array) -> jax.Array:
            return losses.log_odds(self._mutant(key)(look.image[None])[0], look.label)

        doubts = jax.lax.map(doubt, self.keys[:_SURROGATE_MUTANTS])
        return jax.nn.logsumexp(doubts) + losses.log_odds(look.logits, look.label)

    @property
    def passes(self) -> int:  # type: ignore[override]
        return 1 + len(self.keys)

    def sequential_test(
        self, images: Any, *, alpha: float = 0.05, beta: float = 0.05, indifference: float = 0.1
    ) -> Verdicts:
        """Wald's test, which asks each image's mutants only until it can decide. Pure.

        It tells a change rate above `clean_rate` · (1 + `indifference`) from one below
        `clean_rate` · (1 − `indifference`), with error rates `alpha` and `beta`. An image is clean
        if the mutants run out. Many clean images lie above the mean rate, so this does not control
        the false-positive rate; `calibrate` and `flag` do.
        """
        for name, value in {"alpha": alpha, "beta": beta, "indifference": indifference}.items():
            check_real(name, value, positive=True, below=1 if name == "indifference" else 0.5)
        if not is_traced((alpha, beta, indifference)):
            needed = math.log((1 - beta) / alpha) / (2 * math.atanh(indifference))
            if len(self.keys) < needed:
                raise InputError(f"This test needs {math.ceil(needed)} mutants to flag anything.")
        return self._map(_sequential_test, images, alpha, beta, indifference)

    def _mutant(self, key: jax.Array) -> Classifier:
        return self.model.replace(params=mutate(self.model.params, self.operator, self.rate, key))

    def _map(self, function: Any, images: Any, *settings: float) -> Any:
        images = self.checked(images)
        size = batch_size_for(self.model, images.shape, forward_only=True)
        size = min(size, _CPU_BATCH) if jax.default_backend() == "cpu" else size
        shared = self._as_calibrated(), *settings
        return map_images(functools.partial(function, size), shared, images, size)


class Mutation(Detector):
    """Adversarial images change label under small changes to the weights more than clean ones do.

    The score is s(x) = (1/M) Σ_m 1[ŷ_m(x) ≠ ŷ(x)] over M mutants. It finds attacks that stop near
    the boundary; high-confidence and adaptive attacks evade it.

    Wang et al., "Adversarial sample detection for deep neural network through model mutation
    testing", ICSE 2019.

    Attributes:
        operator: "nai" negates a unit's weights and bias, "gf" redraws weights from a normal with
            their tensor's mean and deviation, "ws" shuffles a unit's incoming weights, and "ns"
            switches incoming weights among the units of a layer.
        rate: the share of units or weights changed. The paper has 0.05 for MNIST and 0.005 for
            CIFAR-10; by default it falls from 0.05 until a third of the mutants pass the filter.
        min_accuracy: the filter. A mutant must keep this share of the model's accuracy.
        chunk: the mutants evaluated together. By default 1 on a CPU, where vectorising over
            convolution weights is slow, and 8 elsewhere.

    >>> import advjax
    >>> model, images, labels = advjax.models.toy_problem()
    >>> detector = advjax.detectors.Mutation(mutants=20, operator="gf")
    >>> fitted = detector.fit(model, images, labels, key=jax.random.key(0))
    >>> fitted.score(images).shape
    (4,)
    """

    most_images = 300

    mutants: int = static(default=500)
    operator: str = static(default="nai")
    rate: float | None = static(default=None)
    min_accuracy: float = 0.9
    chunk: int | None = static(default=None)

    def learn(self, material: Material) -> FittedMutation:
        model, images, labels = material.model, material.images, material.labels
        correct = predict(model, images) == labels
        if not correct.any():
            raise InputError("The model gets none of these images right; check labels and model.")
        chunk = self.chunk or (1 if jax.default_backend() == "cpu" else 8)

        @functools.lru_cache(maxsize=1)  # The round that settles the rate is also the first.
        def trial(rate: float, number: int) -> tuple[FittedMutation, np.ndarray, np.ndarray]:
            """A round of candidates, the images that each gets wrong, and which of them pass."""
            keys = jax.random.split(jax.random.fold_in(material.key, number), _ROUND)
            candidates = FittedMutation(
                model=model, keys=keys, clean_rate=0, operator=self.operator, rate=rate, chunk=chunk
            )
            wrong = candidates._map(_all_labels, images) != labels[:, None]
            return candidates, wrong, (~wrong).sum(axis=0) >= self.min_accuracy * correct.sum()

        rate = self.rate or next((r for r in _RATES if trial(r, 0)[2].mean() >= 1 / 3), _RATES[-1])
        kept, changes, tried = [], np.zeros(len(images)), 0
        with tqdm(
            total=self.mutants,
            desc="Mutation",
            unit="mutant",
            delay=1,
            disable=not material.progress,
        ) as bar:
            missing = self.mutants
            while missing:
                if tried > _MAX_TRIES_PER_MUTANT * (self.mutants - missing + 8):
                    raise InputError(
                        f"Only {self.mutants - missing} of {tried} mutants passed the "
                        f"accuracy filter at rate {rate:g}; lower rate or min_accuracy."
                    )
                candidates, wrong, passed = trial(rate, tried // _ROUND)
                chosen = np.flatnonzero(passed)[:missing]
                kept.append(np.asarray(jax.random.key_data(candidates.keys))[chosen])
                changes += wrong[:, chosen].sum(axis=1)
                tried, missing = tried + _ROUND, missing - len(chosen)
                bar.update(len(chosen))

        rates = changes[correct] / self.mutants
        upper = rates.mean() + _Z_99 * rates.std() / math.sqrt(len(rates))
        keys = jax.random.wrap_key_data(
            jnp.asarray(np.concatenate(kept)), impl=jax.random.key_impl(candidates.keys)
        )
        # The sequential test needs a rate strictly between 0 and 1/2.
        return candidates.replace(keys=keys, clean_rate=np.clip(upper, 0.1 / self.mutants, 0.499))

    def validate(self) -> None:
        check_count("mutants", self.mutants)
        check_choice("operator", self.operator, OPERATORS)
        check_real("min_accuracy", self.min_accuracy)
        if self.rate is not None:
            check_real("rate", self.rate, positive=True, below=1)
        if self.chunk is not None:
            check_count("chunk", self.chunk)


def _labels(
    fitted: FittedMutation, first: Any, images: jax.Array, wanted: jax.Array, size: int
) -> jax.Array:
    """The labels [images, chunk] that the chunk of mutants from `first` gives the wanted images."""
    keys = fitted.keys.at[first + jnp.arange(fitted.chunk)].get(mode="clip")
    mutants = jax.vmap(fitted._mutant)(keys)
    label = jax.vmap(lambda mutant, batch: mutant(batch).argmax(axis=-1), (0, None), out_axes=1)
    return in_batches(lambda batch: label(mutants, batch), images, wanted, size)


@functools.partial(jax.jit, static_argnums=0)
def _all_labels(size: int, shared: Any, images: jax.Array, is_real: jax.Array) -> jax.Array:
    (fitted,), images = shared, to_unit(images)
    firsts = jnp.arange(0, len(fitted.keys), fitted.chunk)
    labels = jax.lax.map(lambda first: _labels(fitted, first, images, is_real, size), firsts)
    return labels.swapaxes(0, 1).reshape(len(images), -1)[:, : len(fitted.keys)]


def _tally(
    fitted: FittedMutation, images: jax.Array, is_real: jax.Array, size: int, decided: Any
) -> tuple[jax.Array, jax.Array]:
    """Each image's label changes and mutants asked, up to the first `decided(changes, asked)`."""
    images, total = to_unit(images), len(fitted.keys)
    original = in_batches(lambda batch: fitted.model(batch).argmax(axis=-1), images, is_real, size)

    def is_open(changes: jax.Array, asked: jax.Array) -> jax.Array:
        return is_real & (asked < total) & ~decided(changes, asked)

    def count(tally: Any, labels: jax.Array) -> tuple[Any, None]:
        (changes, asked), asking = tally, is_open(*tally)
        return (changes + (asking & (labels != original)), asked + asking), None

    def ask_chunk(carry: Any) -> Any:
        first, tally = carry
        labels = _labels(fitted, first, images, is_open(*tally), size)
        return first + fitted.chunk, jax.lax.scan(count, tally, labels.T)[0]

    zeros = jnp.zeros(len(images), jnp.int32)
    return jax.lax.while_loop(lambda c: is_open(*c[1]).any(), ask_chunk, (0, (zeros, zeros)))[1]


@functools.partial(jax.jit, static_argnums=0)
def _change_rates(size: int, shared: Any, images: jax.Array, is_real: jax.Array) -> jax.Array:
    (fitted,) = shared
    changes, _ = _tally(fitted, images, is_real, size, lambda *_: jnp.bool_(False))
    return changes.astype(jnp.float32) / len(fitted.keys)


@functools.partial(jax.jit, static_argnums=0)
def _sequential_test(size: int, shared: Any, images: jax.Array, is_real: jax.Array) -> Verdicts:
    fitted, alpha, beta, indifference = shared
    low, high = fitted.clean_rate * (1 - indifference), fitted.clean_rate * (1 + indifference)
    accept, reject = jnp.log(beta / (1 - alpha)), jnp.log((1 - beta) / alpha)

    def evidence(changes: jax.Array, asked: Any) -> jax.Array:
        unchanged = (asked - changes) * (jnp.log1p(-high) - jnp.log1p(-low))
        return changes * jnp.log(high / low) + unchanged

    def decided(changes: jax.Array, asked: jax.Array) -> jax.Array:
        # An image is also clean once the remaining mutants could not convict it.
        at_most = evidence(changes + len(fitted.keys) - asked, len(fitted.keys))
        so_far = evidence(changes, asked)
        return (so_far >= reject) | (so_far <= accept) | (at_most < reject)

    changes, asked = _tally(fitted, images, is_real, size, decided)
    return Verdicts(evidence(changes, asked) >= reject, asked)
