"""The small networks that detectors train. They are linen modules, so their weights are dicts."""

import jax
import jax.numpy as jnp
from flax import linen as nn

SIDE = 32  # The largest side that a generator or decoder draws.
_MOST_POSITIONS = 8


class ConvNet(nn.Module):
    """A 3×3 convolution and 2×2 pooling for each width, then two dense layers."""

    widths: tuple[int, ...]
    hidden: int
    outputs: int = 1
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
        x = 4 * (x - 0.5)
        for width in self.widths:
            x = nn.relu(nn.max_pool(nn.Conv(width, (3, 3))(x), (2, 2), (2, 2), "SAME"))
        window = tuple(-(-side // _MOST_POSITIONS) for side in x.shape[1:3])
        x = nn.avg_pool(x, window, window, "SAME") if max(window) > 1 else x
        x = nn.relu(nn.Dense(self.hidden)(x.reshape(len(x), -1)))
        return nn.Dense(self.outputs)(nn.Dropout(self.dropout)(x, key is None, key))


class Perceptron(nn.Module):
    sizes: tuple[int, ...]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for size in self.sizes[:-1]:
            x = nn.gelu(nn.Dense(size)(x))
        return nn.Dense(self.sizes[-1])(x)


class Encoder(nn.Module):
    """DCGAN's three strided convolutions. It returns its outputs and its last features."""

    width: int
    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = 2 * x - 1
        for factor in (1, 2, 4):
            x = nn.leaky_relu(nn.Conv(factor * self.width, (4, 4), 2)(x), 0.2)
        features = x.reshape(len(x), -1)
        return nn.Dense(self.outputs)(features), features


class Generator(nn.Module):
    """From latent vectors to images of `shape`, by three transposed convolutions."""

    width: int
    shape: tuple[int, ...]

    @nn.compact
    def __call__(self, z: jax.Array) -> jax.Array:
        rows, columns = (-(-side // 8) for side in self.shape[:2])
        x = nn.Dense(rows * columns * 4 * self.width)(z).reshape(len(z), rows, columns, -1)
        for channels in (2 * self.width, self.width, self.shape[2]):
            # A transposed convolution of stride 2, without its multiplications by zero.
            x = nn.Conv(4 * channels, (3, 3))(nn.relu(x)).reshape(len(z), rows, columns, 2, -1)
            rows, columns = 2 * rows, 2 * columns
            x = x.swapaxes(2, 3).reshape(len(z), rows, columns, channels)
        return nn.sigmoid(x[:, : self.shape[0], : self.shape[1]])


def small(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape [H, W, C] at which an image is redrawn."""
    return min(shape[0], SIDE), min(shape[1], SIDE), shape[2]


def shrunk(images: jax.Array) -> jax.Array:
    return resized(images, small(images.shape[-3:]))


def resized(images: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jax.image.resize(jnp.asarray(images), (*images.shape[:-3], *shape), "linear")
