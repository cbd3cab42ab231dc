"""The model under test, with its preprocessing inside it."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from advjax.core.errors import InputError, check_choice, check_count, check_real
from advjax.core.frozen import Frozen, static
from advjax.core.inputs import RANGE_TOLERANCE, as_array, check_layout, is_traced, to_unit
from advjax.core.networks import Activations, FunctionNetwork, Network, split_flax
from advjax.core.revisions import revise

DEFAULT_DRAWS = 20


class Classifier(Frozen):
    """Maps images in [0, 1] to logits. A pytree whose leaves are the weights.

    Attributes:
        mean, std: applied to the pixels before the network, so radii stay in pixel units.
        outputs: what the network returns, "logits" or "probabilities".
        random: whether the network needs a key.
        draws: for a random network, the number of fresh draws behind each judgement. It is
            fooled when at least half of them are, and gradients are averaged over them.

    >>> model = Classifier.from_fn(lambda w, x: x.reshape(len(x), -1) @ w, jnp.ones((16, 3)))
    >>> model(jnp.zeros((5, 4, 4, 1))).shape
    (5, 3)
    """

    network: Network = static()
    params: Any = dataclasses.field(metadata={"keep_dtype": True})
    mean: Any = None
    std: Any = None
    outputs: str = static(default="logits")
    random: bool = static(default=False)
    draws: int = static(default=DEFAULT_DRAWS)

    @classmethod
    def from_flax(
        cls,
        module: Any,
        variables: Any = None,
        *,
        mean: Any = None,
        std: Any = None,
        outputs: str = "logits",
        random: bool = False,
        draws: int = DEFAULT_DRAWS,
        **options: Any,
    ) -> Self:
        """Wraps an NNX module, or a linen module and its `variables`.

        Further keywords, such as `train=False`, go to every call of the module.
        """
        network, params = split_flax(module, variables, options)
        settings: dict[str, Any] = {"outputs": outputs, "random": random, "draws": draws}
        return revise(cls(network=network, params=params, **_normalisation(mean, std), **settings))

    @classmethod
    def from_fn(
        cls,
        apply: Callable[..., jax.Array],
        params: Any = None,
        *,
        mean: Any = None,
        std: Any = None,
        activations: Callable[..., Activations] | None = None,
        **settings: Any,
    ) -> Self:
        """Wraps `apply(params, images)`, or `apply(params, images, key)` with `random=True`.

        `activations` takes the same arguments and returns a dict of named layers.
        """
        network, params = FunctionNetwork(apply, activations), jax.tree.map(jnp.asarray, params)
        return revise(cls(network=network, params=params, **_normalisation(mean, std), **settings))

    @classmethod
    def from_callable(
        cls,
        function: Callable[[Any], Any],
        classes: int | None = None,
        *,
        channels_first: bool = False,
        mean: Any = None,
        std: Any = None,
        outputs: str = "logits",
        batch_size: int | None = None,
        random: bool = False,
        draws: int = DEFAULT_DRAWS,
    ) -> Self:
        """Wraps any function from a float32 NumPy batch to scores, for attacks without gradients.

        It is called by one thread at a time, first on two blank images, and must not use JAX.

        Args:
            classes: needed only if `outputs` is "labels", for a function that returns [N] of them.
            channels_first: give it [N, C, H, W], as PyTorch expects.
            batch_size: the only number of images that it takes, if there is one.

        >>> model = Classifier.from_callable(lambda batch: batch.sum(axis=(1, 2)))
        >>> model(jnp.ones((1, 2, 2, 3))).tolist()
        [[4.0, 4.0, 4.0]]
        """
        from advjax.core.foreign import ForeignNetwork  # It builds on this module.

        network = ForeignNetwork(function, classes, channels_first, outputs, batch_size)
        settings: dict[str, Any] = {"random": random, "draws": draws, **_normalisation(mean, std)}
        outputs = "logits" if outputs == "labels" else outputs
        return cls(network=network, params=network.params(), outputs=outputs, **settings)

    def validate(self) -> None:
        check_choice("outputs", self.outputs, ("logits", "probabilities"))
        check_count("draws", self.draws)

    @property
    def votes(self) -> int:
        """The passes behind one judgement."""
        return self.draws if self.random else 1

    def __call__(self, images: Any, *, key: jax.Array | None = None) -> jax.Array:
        """Float32 logits [N, classes] for images [N, H, W, C], as uint8 or in [0, 1]."""
        outputs = self.raw_outputs(images, key=key)
        if self.outputs == "probabilities":
            return jnp.log(jnp.maximum(outputs, jnp.finfo(jnp.float32).tiny))
        return outputs

    def raw_outputs(self, images: Any, *, key: jax.Array | None = None) -> jax.Array:
        """What the network itself returns, be it logits or probabilities."""
        outputs = self._apply("__call__", images, key)
        if getattr(outputs, "ndim", None) != 2 or outputs.shape[1] < 2:
            raise InputError(
                f"The model returned {jax.tree.map(jnp.shape, outputs)}, but must return one array "
                "[N, classes] with two classes or more. For a single logit z, return [0, z]."
            )
        return outputs.astype(jnp.float32)

    def activations(self, images: Any, *, key: jax.Array | None = None) -> Activations:
        """Each submodule's output by its path, such as "layer1.0.conv1", and the "logits"."""
        return {**self.layers(images, key=key), "logits": self(images, key=key)}

    def layers(self, images: Any, *, key: jax.Array | None = None) -> Activations:
        """`activations` without the logits."""
        return self._apply("activations", images, key)

    def _apply(self, method_name: str, images: Any, key: jax.Array | None) -> Any:
        if self.random and key is None:
            raise InputError("This model is random, so it needs key=jax.random.key(seed).")
        images = as_array(images)
        check_layout(images)
        inputs = jnp.asarray(to_unit(images))
        for statistic in (self.mean, self.std):
            if statistic is not None and jnp.shape(statistic)[-1] not in (1, inputs.shape[-1]):
                raise InputError(
                    f"The model is normalised for {jnp.shape(statistic)[-1]} channels, but the "
                    f"images have {inputs.shape[-1]}. Use the data that it was trained for."
                )
        if self.mean is not None:
            inputs = inputs - self.mean
        if self.std is not None:
            inputs = inputs / self.std
        arguments = self.params, inputs, key if self.random else None
        if (revision := getattr(self.network, "revision", None)) and is_traced(arguments):
            revision.record_trace(self.network, method_name, *arguments)
        # GPUs and TPUs lower the precision by default, which flips examples near the boundary.
        with jax.default_matmul_precision("highest"):
            return getattr(self.network, method_name)(*arguments)


def check_classifier(model: Any) -> None:
    if not isinstance(model, Classifier):
        raise InputError(
            f"The model is a {type(model).__name__}; "
            "wrap it with advjax.Classifier.from_flax, from_fn or from_callable."
        )


def _normalisation(mean: Any, std: Any) -> dict[str, Any]:
    """One value per channel, from scalars, sequences or arrays."""
    if mean is not None:
        check_real(
            "mean (in the pixels' units, from 0 to 1)",
            mean,
            below=1 + RANGE_TOLERANCE,
            several=True,
        )
    if std is not None:
        check_real("std", std, positive=True, several=True)
    return {"mean": _per_channel(mean), "std": _per_channel(std)}


def _per_channel(values: Any) -> jax.Array | None:
    if values is None:
        return None
    array = jnp.asarray(values, jnp.float32)
    if array.squeeze().ndim > 1:
        raise InputError(f"mean and std take one value per channel, not shape {array.shape}.")
    return array.ravel()
