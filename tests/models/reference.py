"""Layers in NumPy and in PyTorch's layout, which make up their weights as they are first used."""

import numpy as np
from scipy import special


class Weights(dict):
    """After one forward pass, this is the state dict of the network that it spelt out."""

    def array(self, name, *shape, low=-1.0, high=1.0):
        rng = np.random.default_rng(len(self))
        return self.setdefault(name, rng.uniform(low, high, shape).astype(np.float32))

    def conv(self, name, x, outputs, size, stride=1, padding=None):
        padding = padding or (size // 2,) * 2
        x = np.pad(x, [(0, 0), (0, 0), padding, padding])
        windows = np.lib.stride_tricks.sliding_window_view(x, (size, size), (2, 3))
        scale = 2 / size / x.shape[1] ** 0.5
        kernel = self.array(
            f"{name}.weight", outputs, x.shape[1], size, size, low=-scale, high=scale
        )
        return np.einsum("nchwij,ocij->nohw", windows[:, :, ::stride, ::stride], kernel)

    def batch_norm(self, name, x):
        self[f"{name}.num_batches_tracked"] = np.array(7)
        mean, bias = (self.array(f"{name}.{k}", x.shape[1]) for k in ("running_mean", "bias"))
        var, scale = (
            self.array(f"{name}.{k}", x.shape[1], low=0.5, high=2)
            for k in ("running_var", "weight")
        )
        return np.moveaxis(
            (np.moveaxis(x, 1, -1) - mean) / np.sqrt(var + 1e-5) * scale + bias, -1, 1
        )

    def layer_norm(self, name, x, epsilon):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
        scale, bias = (self.array(f"{name}.{k}", x.shape[-1]) for k in ("weight", "bias"))
        return x * scale + bias

    def dense(self, name, x, outputs, bias=True):
        x = x @ self.array(f"{name}.weight", outputs, x.shape[-1]).T
        return x + self.array(f"{name}.bias", outputs) if bias else x


def relu(x):
    return np.maximum(x, 0)


def silu(x):
    return x * special.expit(x)
