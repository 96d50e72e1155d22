"""Quantises a published model, fine-tunes it by distillation, and deploys it."""

import argparse
import pathlib
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure
from tqdm import trange

from examples import command
from examples.pretrained import deployment, gpt2, resnet
from examples.pretrained.task import Distance, Task
from jax_ops.nnx import calibrate, export_quantized, quantization_report, quantize_model

TASKS = {"resnet18": resnet.task, "distilgpt2": gpt2.task}


@nnx.jit(static_argnames="distance")
def train_step(
    student: Any, teacher: Any, optimizer: nnx.Optimizer, batch: np.ndarray, distance: Distance
) -> jax.Array:
    targets = teacher(batch)
    loss, gradients = nnx.value_and_grad(lambda model: distance(model(batch), targets))(student)
    optimizer.update(student, gradients)
    return loss


def of_quantizers(parameters: Any) -> Any:
    return jax.tree.map_with_path(lambda path, _: "quantizer" in str(path), parameters)


def distil(student: nnx.Module, task: Task, steps: int) -> list[float]:
    """Trains the weights and steps to give the float model's predictions. It needs no labels."""
    schedule = optax.cosine_decay_schedule(task.learning_rate, steps)
    # Adam moves every parameter equally far, and a step is much smaller than its weights.
    rule = optax.chain(optax.adam(schedule), optax.masked(optax.scale(0.1), of_quantizers))
    optimizer = nnx.Optimizer(student, rule, wrt=nnx.Param)
    rng = np.random.default_rng(2)
    return [
        float(train_step(student, task.model, optimizer, task.draw_to_train(rng), task.distance))
        for _ in trange(steps, desc="Fine-tuning", leave=False)
    ]


def draw(task: Task, scores: dict[str, float], losses: list[float], path: pathlib.Path) -> None:
    figure = Figure((11, 4), layout="constrained")
    bars, curve = figure.subplots(1, 2)
    bars.bar_label(bars.barh(list(scores), list(scores.values())), fmt="%.3g", padding=3)
    bars.set(xlabel=f"held-out {task.measure} (lower is better)", xmargin=0.15)
    bars.invert_yaxis()
    curve.plot(losses)
    curve.set(xlabel="fine-tuning step", ylabel="distance from the float model", ylim=0)
    command.save(figure, path)


def parse_options() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = command.parser(__doc__, "pretrained")
    add = parser.add_argument
    add("--model", choices=TASKS, default="resnet18", help="(default: resnet18)")
    add("--bits", type=int, choices=range(2, 8), default=4, help="of the weights (default: 4)")
    add("--steps", type=command.count, default=100, help="of fine-tuning (default: 100)")
    add("--small", action="store_true", help="little data and no comparisons, for a quick try")
    return parser, parser.parse_args()


def main() -> None:
    parser, options = parse_options()
    try:
        task = TASKS[options.model](options.small)
    except OSError as error:
        parser.error(f"cannot download {options.model} from Hugging Face: {error}")
    rng, scores = np.random.default_rng(0), {}
    batches = [task.draw_to_calibrate(rng) for _ in range(2 if options.small else 8)]
    options.out.parent.mkdir(parents=True, exist_ok=True)

    def score(title: str, model: nnx.Module) -> None:
        scores[title] = task.score(model)
        print(f"{title:<28}{scores[title]:8.3f}", flush=True)

    def calibrated(bits: int, keywords: dict[str, Any]) -> nnx.Module:
        model = quantize_model(task.model, weight_bits=bits, **keywords)
        model.eval()
        if not options.small:
            calibrate(model, batches, method="minmax")
            score(f"{bits} bits, min-max", model)
        calibrate(model, batches)
        score(f"{bits} bits, calibrated", model)
        return model

    print(f"The {task.measure} of {options.model}, on held-out data:")
    score("float32", task.model)
    at_8_bits = calibrated(8, task.at_8_bits)
    student = calibrated(options.bits, task.at_few_bits)
    losses = distil(student, task, options.steps)
    score(f"{options.bits} bits, fine-tuned", student)
    print(f"\n{quantization_report(student)}\n")

    layers = export_quantized(student)
    arrays = {f"{path}.{name}": v for path, own in layers.items() for name, v in own.items()}
    np.savez(options.out.with_suffix(".npz"), **arrays)  # type: ignore[arg-type]
    if options.model == "resnet18":  # Only with its inputs quantised does a model run on integers.
        models = {"float32": task.model, "8_bits": at_8_bits}
        if not options.small:
            models[f"{options.bits}_bits"] = student
        deployment.compare(models, batches[0], task.held_out, options.out)
    draw(task, scores, losses, options.out)


if __name__ == "__main__":
    main()
