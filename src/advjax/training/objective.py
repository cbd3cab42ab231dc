"""A regimen and a network as the function that the loop minimises."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from advjax.core.classifier import Classifier
from advjax.core.devices import map_parts
from advjax.core.frozen import Frozen, static
from advjax.core.inputs import to_unit
from advjax.core.kernels import with_fast_kernels
from advjax.core.networks import reseed
from advjax.training.regimen import Lesson, Regimen


class Objective(Frozen):
    """Its weights are a pair: the network's, and the regimen's own."""

    regimen: Regimen
    augment: Any
    live: Any = static()  # The module's structure in training mode, and in inference mode.
    inference: Any = static()
    revision: Any = static()  # Of the module's code, which an equal structure does not fix.
    mean: Any
    std: Any

    def __call__(
        self, weights: Any, statistics: Any, batch: Any, key: jax.Array, done: jax.Array
    ) -> Any:
        model_key, loss_key = jax.random.split(key)
        lesson = batch if isinstance(batch, Lesson) else self._lesson(batch[0], batch[1], key)
        regimen = self._with_own(weights).at(done)
        frozen, passes = self.frozen(weights, statistics), 0

        def in_training(_: Any, inputs: jax.Array) -> jax.Array:
            """Each pass draws afresh, and adds to the batch statistics."""
            nonlocal statistics, passes
            pass_key, passes = jax.random.fold_in(model_key, passes), passes + 1
            network = functools.partial(self._pass, weights[0], statistics, pass_key)
            logits, statistics = regimen.apply(network, inputs, jax.random.fold_in(pass_key, 2**20))
            return logits

        value = regimen.loss(Classifier.from_fn(in_training), frozen, lesson, loss_key)
        return value, statistics

    def attacked(self, weights: Any, statistics: Any, batch: Any, key: Any, done: Any) -> Lesson:
        """The batch with its examples. One program would keep only one lane busy with them."""
        shared = self, weights, statistics, key, done
        return map_parts(Objective._attacked, shared, (*batch, np.arange(len(batch[0]))))

    def frozen(self, weights: Any, statistics: Any) -> Classifier:
        module = nnx.merge(self.inference, weights[0], statistics, copy=True)
        return Classifier.from_flax(module, mean=self.mean, std=self.std)

    @jax.jit
    def survivors(self, weights: Any, statistics: Any, batch: Any, key: jax.Array) -> jax.Array:
        judge = with_fast_kernels(self._with_own(weights).survives)
        return judge(self.frozen(weights, statistics), to_unit(batch[0]), batch[1], key)

    @staticmethod
    @jax.jit
    def _attacked(shared: Any, part: Any) -> Lesson:
        self, weights, statistics, key, done = shared
        lesson = self._lesson(part[0], part[1], key, part[2])
        attack = with_fast_kernels(self._with_own(weights).at(done).examples)
        examples = attack(self.frozen(weights, statistics), lesson, jax.random.fold_in(key, 3))
        return lesson._replace(examples=examples)

    def _lesson(self, images: Any, labels: Any, key: jax.Array, places: Any = None) -> Lesson:
        images, places = to_unit(images), jnp.arange(len(images)) if places is None else places
        if self.augment is not None:
            keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(key, 2), places)
            images = jax.vmap(self.augment)(images, keys)
        return Lesson(images, labels, places)

    def _with_own(self, weights: Any) -> Regimen:
        return self.regimen if weights[1] is None else self.regimen.replace(own=weights[1])

    def _pass(self, weights: Any, statistics: Any, key: jax.Array, images: jax.Array) -> Any:
        live = nnx.merge(self.live, weights, statistics, copy=True)
        reseed(live, key)
        logits = Classifier.from_fn(lambda _, x: live(x), mean=self.mean, std=self.std)(images)
        return logits, nnx.state(live, nnx.Not(nnx.Param))
