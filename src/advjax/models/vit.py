"""The vision transformer of Dosovitskiy et al., ICLR 2021, as `transformers` defines it."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from advjax.core.errors import InputError, check_choice, check_count, check_real
from advjax.core.preprocessing import parse_size
from advjax.models.layers import MAX_BLOCKS

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(nnx.gelu, approximate=False),
    "gelu_new": nnx.gelu,
    "gelu_pytorch_tanh": nnx.gelu,
    "relu": nnx.relu,
}


@dataclasses.dataclass(frozen=True)
class ViTConfig:
    """The entries of a config.json that shape the network, with their defaults there."""

    image_size: int | tuple[int, int] = 224
    patch_size: int | tuple[int, int] = 16
    num_channels: int = 3
    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12
    qkv_bias: bool = True
    head_dim: int | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.type is int:
                check_count(field.name, getattr(self, field.name))
        for name in ("image_size", "patch_size"):
            object.__setattr__(self, name, parse_size(name, getattr(self, name)))
        if self.head_dim is not None:
            check_count("head_dim", self.head_dim)
        check_choice("hidden_act", self.hidden_act, _ACTIVATIONS)
        check_real("layer_norm_eps", self.layer_norm_eps)
        if self.num_hidden_layers > MAX_BLOCKS or self.num_attention_heads > self.hidden_size:
            raise InputError(
                f"A ViT has up to {MAX_BLOCKS} layers, and num_attention_heads up to hidden_size."
            )


class EncoderBlock(nnx.Module):
    def __init__(self, config: ViTConfig, rngs: nnx.Rngs) -> None:
        width, self.config = config.hidden_size, config
        self.layernorm_before, self.layernorm_after = _norm(config, rngs), _norm(config, rngs)
        heads = config.num_attention_heads
        attention_width = heads * (config.head_dim or width // heads)
        self.query, self.key, self.value = (
            nnx.Linear(width, attention_width, use_bias=config.qkv_bias, rngs=rngs)
            for _ in range(3)
        )
        self.attended = nnx.Linear(attention_width, width, rngs=rngs)
        self.intermediate = nnx.Linear(width, config.intermediate_size, rngs=rngs)
        self.output = nnx.Linear(config.intermediate_size, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        normed, heads = self.layernorm_before(x), self.config.num_attention_heads
        query, key, value = (
            project(normed).reshape(*x.shape[:2], heads, -1)
            for project in (self.query, self.key, self.value)
        )
        weights = nnx.softmax(jnp.einsum("nqhd,nkhd->nhqk", query * query.shape[-1] ** -0.5, key))
        x += self.attended(jnp.einsum("nhqk,nkhd->nqhd", weights, value).reshape(*x.shape[:2], -1))
        activation = _ACTIVATIONS[self.config.hidden_act]
        return x + self.output(activation(self.intermediate(self.layernorm_after(x))))


class ViT(nnx.Module):
    def __init__(self, config: ViTConfig, classes: int, *, rngs: nnx.Rngs) -> None:
        width, patch = config.hidden_size, parse_size("patch_size", config.patch_size)
        sides = parse_size("image_size", config.image_size)
        self.image_shape = (*sides, config.num_channels)
        self.projection = nnx.Conv(config.num_channels, width, patch, patch, padding=0, rngs=rngs)
        self.cls_token = nnx.Param(jnp.zeros((1, 1, width)))
        tokens = 1 + (sides[0] // patch[0]) * (sides[1] // patch[1])
        self.position_embeddings = nnx.Param(jnp.zeros((1, tokens, width)))
        self.layer = nnx.List([EncoderBlock(config, rngs) for _ in range(config.num_hidden_layers)])
        self.layernorm = _norm(config, rngs)
        self.classifier = nnx.Linear(width, classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        if x.shape[1:] != self.image_shape:
            raise InputError(
                f"This ViT takes images of shape {self.image_shape}, not {x.shape[1:]}. "
                f"Resize them to {self.image_shape[0]}×{self.image_shape[1]} pixels; "
                "see models.load_preprocessing."
            )
        patches = self.projection(x)
        patches = patches.reshape(len(x), -1, patches.shape[-1])
        x = jnp.concatenate([jnp.repeat(self.cls_token[...], len(x), axis=0), patches], axis=1)
        x += self.position_embeddings[...]
        for block in self.layer:
            x = block(x)
        return self.classifier(self.layernorm(x[:, 0]))


def _norm(config: ViTConfig, rngs: nnx.Rngs) -> nnx.LayerNorm:
    # The fast variance cancels badly on the large values that trained transformers hold.
    return nnx.LayerNorm(
        config.hidden_size, epsilon=config.layer_norm_eps, use_fast_variance=False, rngs=rngs
    )
