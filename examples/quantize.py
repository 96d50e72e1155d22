"""Trains a small network on handwritten digits, quantises it with LSQ, and exports its integers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import sklearn.datasets
from flax import nnx
from jax.typing import ArrayLike
from matplotlib.figure import Figure
from tqdm import trange

from examples import command
from jax_ops.nnx import Dropout, calibrate, export_quantized, quantize_model

Digits = tuple[np.ndarray, np.ndarray]
Exported = dict[str, dict[str, np.ndarray]]
BATCH = 64


class Network(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.conv1 = nnx.Conv(1, 16, (3, 3), rngs=rngs)
        self.conv2 = nnx.Conv(16, 32, (3, 3), 2, rngs=rngs)
        self.dropout = Dropout(0.25, rngs=rngs)
        self.head = nnx.Linear(4 * 4 * 32, 10, rngs=rngs)

    def __call__(self, images: ArrayLike) -> jax.Array:
        x = nnx.relu(self.conv2(nnx.relu(self.conv1(jnp.asarray(images)))))
        return self.head(self.dropout(x.reshape(len(x), -1)))


@nnx.jit
def train_step(model: Network, optimizer: nnx.Optimizer, x: ArrayLike, labels: ArrayLike) -> None:
    def loss(model: Network) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()

    optimizer.update(model, nnx.grad(loss)(model))


def train(model: Network, data: Digits, steps: int, rate: float, title: str) -> None:
    model.train()
    schedule, rng = optax.cosine_decay_schedule(rate, steps), np.random.default_rng(0)
    optimizer = nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)
    for _ in trange(steps, desc=title, leave=False):
        chosen = rng.integers(len(data[0]), size=BATCH)
        train_step(model, optimizer, data[0][chosen], data[1][chosen])


def predict(model: Network, x: np.ndarray) -> np.ndarray:
    return np.asarray(nnx.jit(Network.__call__)(nnx.view(model, deterministic=True), x))


def predict_with_integers(layers: Exported, x: np.ndarray) -> np.ndarray:
    """The network from its export alone. Every product and sum is of integers."""

    def layer(name: str, x: np.ndarray, stride: int = 0) -> np.ndarray:
        own = layers[name]
        zero, top = own["input_zero_point"], 2 ** own["input_bits"] - 1
        codes = np.rint(x / own["input_step"] + np.float32(zero)).clip(0, top).astype(np.int32)
        left, right = jnp.int32(codes - zero), jnp.int32(own["codes"]) - own["zero_point"]
        axes = "NHWC", "HWIO", "NHWC"
        if stride:
            sums = jax.lax.conv_general_dilated(
                left, right, (stride,) * 2, "SAME", None, None, axes
            )
        else:
            sums = jnp.dot(left, right)
        return np.asarray(sums, np.float32) * (own["input_step"] * own["step"]) + own["bias"]

    x = layer("conv2", layer("conv1", x, 1).clip(0), 2).clip(0)
    return layer("head", x.reshape(len(x), -1))


def main() -> None:
    parser = command.parser(__doc__, "quantize")
    parser.add_argument("--steps", type=command.count, default=1500, help="of each training run")
    parser.add_argument("--bits", type=int, nargs="+", choices=range(2, 9), default=[8, 4, 3, 2])
    options = parser.parse_args()
    digits = sklearn.datasets.load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = digits.images[order, ..., None].astype("f4") / 16, digits.target[order]
    training, held_out = (images[540:], labels[540:]), images[:540]

    def accuracy(logits: np.ndarray) -> float:
        return 100 * float(np.mean(logits.argmax(1) == labels[:540]))

    model = Network(nnx.Rngs(0))
    train(model, training, options.steps, 3e-3, "float")
    baseline = accuracy(predict(model, held_out))
    print(f"Accuracy on {len(held_out)} held-out digits, in float32: {baseline:.1f}%")
    print("bits  rounded     LSQ  exported  largest difference of their logits")
    rows = []
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for bits in options.bits:
        quantized = quantize_model(model, weight_bits=bits, input_bits=bits)
        calibrate(quantized, [training[0]])
        rounded = accuracy(predict(quantized, held_out))
        train(quantized, training, options.steps, 1e-3, f"{bits} bits")
        layers = export_quantized(quantized)
        logits, exported = predict(quantized, held_out), predict_with_integers(layers, held_out)
        rows.append((rounded, accuracy(logits)))
        scores = f"{rounded:7.1f}% {accuracy(logits):6.1f}% {accuracy(exported):8.1f}%"
        print(f"{bits:4} {scores}  {np.abs(logits - exported).max():.1e}")
        flat = {
            f"{path}.{name}": v for path, arrays in layers.items() for name, v in arrays.items()
        }
        np.savez(options.out.with_name(f"{options.out.stem}_{bits}_bits.npz"), **flat)  # type: ignore[arg-type]

    figure = Figure((6, 4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(baseline, color="grey", ls="--", label="float32")
    axes.plot(list(map(str, options.bits)), rows, "o-", label=["rounded, not trained", "LSQ"])
    axes.set(xlabel="bits of every layer's weights and input", ylabel="held-out accuracy, %")
    axes.legend()
    command.save(figure, options.out)


if __name__ == "__main__":
    main()
