"""ResNet-18 in NNX."""

import jax
from flax import nnx


def convolution(first: int, last: int, size: int, stride: int, rngs: nnx.Rngs) -> nnx.Conv:
    return nnx.Conv(first, last, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, first: int, last: int, rngs: nnx.Rngs) -> None:
        self.conv1 = convolution(first, last, 3, last // first, rngs)
        self.conv2 = convolution(last, last, 3, 1, rngs)
        self.bn1, self.bn2 = nnx.BatchNorm(last, rngs=rngs), nnx.BatchNorm(last, rngs=rngs)
        self.downsample = nnx.Sequential()
        if first != last:
            shortcut = convolution(first, last, 1, 2, rngs)
            self.downsample = nnx.Sequential(shortcut, nnx.BatchNorm(last, rngs=rngs))

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        return nnx.relu(y + self.downsample(x))


class ResNet18(nnx.Module):
    """Its attributes have timm's names, so that the state dict loads as it is."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        def stage(first: int, last: int) -> nnx.Sequential:
            return nnx.Sequential(Block(first, last, rngs), Block(last, last, rngs))

        self.conv1, self.bn1 = convolution(3, 64, 7, 2, rngs), nnx.BatchNorm(64, rngs=rngs)
        self.layer1, self.layer2 = stage(64, 64), stage(64, 128)
        self.layer3, self.layer4 = stage(128, 256), stage(256, 512)
        self.fc = nnx.Linear(512, 1000, rngs=rngs)

    def features(self, images: jax.Array) -> jax.Array:
        x = nnx.relu(self.bn1(self.conv1(images)))
        x = nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        return self.layer4(self.layer3(self.layer2(self.layer1(x))))

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.fc(self.features(images).mean((1, 2)))
