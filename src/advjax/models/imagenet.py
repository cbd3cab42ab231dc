"""Convolutional ImageNet networks, with the layer names of timm."""

from collections.abc import Sequence

import jax
from flax import nnx

from advjax.models.layers import batch_norm, blocks_of, conv

# Each stage's expansion, channels, blocks and stride: table 2 of Sandler et al., CVPR 2018.
_MOBILENET_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


class ResidualBlock(nnx.Module):
    """Convolutions, each given as (channels, size, stride), beside a shortcut."""

    def __init__(self, inputs: int, plan: Sequence[tuple[int, int, int]], rngs: nnx.Rngs) -> None:
        self.depth, channels = len(plan), inputs
        for number, (outputs, size, stride) in enumerate(plan, 1):
            setattr(self, f"conv{number}", conv(channels, outputs, size, stride, rngs))
            setattr(self, f"bn{number}", batch_norm(outputs, rngs))
            channels = outputs
        stride = max(stride for _, _, stride in plan)
        self.downsample = nnx.List(
            [conv(inputs, channels, 1, stride, rngs), batch_norm(channels, rngs)]
            if stride > 1 or channels != inputs
            else []
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        residual = x
        for number in range(1, self.depth + 1):
            residual = nnx.relu(residual) if number > 1 else residual
            residual = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(residual))
        for layer in self.downsample:
            x = layer(x)
        return nnx.relu(residual + x)


class ImageNetResNet(nnx.Module):
    """He et al., CVPR 2016. As in PyTorch, a bottleneck strides in its 3×3 convolution.

    Args:
        bottleneck: the middle width of the first stage's bottlenecks, or None for basic blocks.
    """

    def __init__(
        self,
        colours: int,
        classes: int,
        *,
        blocks: Sequence[int],
        bottleneck: int | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        channels = 64
        self.conv1, self.bn1 = conv(colours, channels, 7, 2, rngs), batch_norm(channels, rngs)
        for stage, count in enumerate(blocks):
            layer = []
            for stride in [2 if stage else 1] + [1] * (count - 1):
                width = (bottleneck or 64) * 2**stage
                plan = [(width, 3, stride), (width, 3, 1)]
                if bottleneck:
                    plan = [(width, 1, 1), (width, 3, stride), (256 * 2**stage, 1, 1)]
                layer.append(ResidualBlock(channels, plan, rngs))
                channels = plan[-1][0]
            setattr(self, f"layer{stage + 1}", nnx.List(layer))
        self.stages = len(blocks)
        self.fc = nnx.Linear(channels, classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.max_pool(nnx.relu(self.bn1(self.conv1(x))), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in blocks_of(self):
            x = block(x)
        return self.fc(x.mean(axis=(1, 2)))


class SeparableBlock(nnx.Module):
    """A depthwise convolution, then a pointwise one."""

    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.conv_dw = conv(inputs, inputs, 3, 1, rngs, feature_group_count=inputs)
        self.conv_pw = conv(inputs, outputs, 1, 1, rngs)
        self.bn1, self.bn2 = batch_norm(inputs, rngs), batch_norm(outputs, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.bn2(self.conv_pw(nnx.relu6(self.bn1(self.conv_dw(x)))))


class InvertedBlock(nnx.Module):
    """Widens, filters each channel, and narrows again."""

    def __init__(self, inputs: int, width: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        self.skips = stride == 1 and inputs == outputs
        self.conv_pw = conv(inputs, width, 1, 1, rngs)
        self.conv_dw = conv(width, width, 3, stride, rngs, feature_group_count=width)
        self.conv_pwl = conv(width, outputs, 1, 1, rngs)
        self.bn1, self.bn2, self.bn3 = (batch_norm(n, rngs) for n in (width, width, outputs))

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = nnx.relu6(self.bn1(self.conv_pw(x)))
        narrow = self.bn3(self.conv_pwl(nnx.relu6(self.bn2(self.conv_dw(wide)))))
        return narrow + x if self.skips else narrow


class MobileNetV2(nnx.Module):
    """Sandler et al., CVPR 2018, at width 1."""

    def __init__(self, colours: int, classes: int, *, rngs: nnx.Rngs) -> None:
        channels, stages = 32, []
        self.conv_stem, self.bn1 = conv(colours, channels, 3, 2, rngs), batch_norm(channels, rngs)
        for expansion, outputs, count, first_stride in _MOBILENET_STAGES:
            stage = []
            for stride in [first_stride] + [1] * (count - 1):
                stage.append(
                    InvertedBlock(channels, expansion * channels, outputs, stride, rngs)
                    if expansion > 1
                    else SeparableBlock(channels, outputs, rngs)
                )
                channels = outputs
            stages.append(nnx.List(stage))
        self.blocks = nnx.List(stages)
        self.conv_head, self.bn2 = conv(channels, 1280, 1, 1, rngs), batch_norm(1280, rngs)
        self.classifier = nnx.Linear(1280, classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu6(self.bn1(self.conv_stem(x)))
        for stage in self.blocks:
            for block in stage:
                x = block(x)
        return self.classifier(nnx.relu6(self.bn2(self.conv_head(x))).mean(axis=(1, 2)))
