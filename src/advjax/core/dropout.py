"""A model with its dropout switched on, and everything else in inference mode."""

import dataclasses
import itertools
from typing import Any

import jax
from flax import linen, nnx

from advjax.core.classifier import Classifier
from advjax.core.networks import Activations, FunctionNetwork, LinenNetwork, NNXNetwork


def with_dropout(model: Classifier) -> Classifier:
    """It takes a key. If the model has no Flax `Dropout`, every draw is the same."""
    if isinstance(model.network, NNXNetwork | LinenNetwork):
        return model.replace(network=_Dropping(model.network), random=True)
    if isinstance(model.network, FunctionNetwork):  # It would not take a key.
        return model

    def is_model(node: Any) -> bool:
        return isinstance(node, Classifier)

    params = jax.tree.map(
        lambda x: with_dropout(x) if is_model(x) else x, model.params, is_leaf=is_model
    )
    return model.replace(params=params, random=True)


@dataclasses.dataclass(frozen=True)
class _Dropping:
    network: Any

    def __call__(self, params: Any, inputs: jax.Array, key: Any) -> jax.Array:
        keys = (jax.random.fold_in(key, number) for number in itertools.count())
        if isinstance(self.network, NNXNetwork):
            module = self.network.module(params)
            for _, layer in nnx.iter_modules(module):
                if isinstance(layer, nnx.Dropout):
                    layer.deterministic, layer.rngs = False, nnx.data(nnx.Rngs(next(keys)))
            return module(inputs, **dict(self.network.options))

        def drop(call: Any, arguments: Any, options: Any, context: Any) -> Any:
            layer = context.module
            if not isinstance(layer, linen.Dropout) or context.method_name != "__call__":
                return call(*arguments, **options)
            live = nnx.Dropout(layer.rate, broadcast_dims=layer.broadcast_dims)
            return live(arguments[0], deterministic=False, rngs=nnx.Rngs(next(keys)))

        with linen.intercept_methods(drop):
            return self.network(params, inputs, None)

    def activations(self, params: Any, inputs: jax.Array, key: jax.Array | None) -> Activations:
        return {}
