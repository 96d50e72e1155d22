"""Quantises published models, fine-tunes them by distillation, and runs them in onnxruntime."""

import argparse
import functools
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure, SubFigure
from tqdm import trange

from examples import command
from examples.pretrained import deployment, gpt2, resnet
from examples.pretrained.task import Distance, Task, predict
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


def distil(student: nnx.Module, task: Task, steps: int) -> list[float]:
    """Trains the weights and steps to give the float model's predictions. It needs no labels."""
    schedule = optax.cosine_decay_schedule(task.learning_rate, steps)
    optimizer = nnx.Optimizer(student, optax.adam(schedule), wrt=nnx.Param)
    rng = np.random.default_rng(2)
    return [
        float(train_step(student, task.model, optimizer, task.draw_to_train(rng), task.distance))
        for _ in trange(steps, desc="Fine-tuning", leave=False)
    ]


def draw(figure: SubFigure, measure: str, scores: dict[str, float], losses: list[float]) -> None:
    bars, curve = figure.subplots(1, 2)
    bars.bar_label(bars.barh(list(scores), list(scores.values())), fmt="%.3g", padding=3)
    bars.set(xlabel=f"held-out {measure} (lower is better)", xmargin=0.15)
    bars.invert_yaxis()
    curve.plot(losses)
    curve.set(xlabel="fine-tuning step", ylabel="distance from the float model", ylim=0)


def parse_options() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = command.parser(__doc__, "pretrained")
    add = parser.add_argument
    add("--model", choices=TASKS, help="(default: each in turn)")
    add("--bits", type=int, choices=range(2, 8), default=4, help="of the weights (default: 4)")
    add("--steps", type=command.count, help="of fine-tuning (default: 100, or 40 for distilgpt2)")
    add("--small", action="store_true", help="little data and no comparisons, for a quick try")
    return parser, parser.parse_args()


def quantise_and_deploy(
    name: str, task: Task, options: argparse.Namespace
) -> tuple[dict[str, float], list[float]]:
    """Gives the scores of the model's forms, and the losses of fine-tuning."""
    rng, scores = np.random.default_rng(0), {}
    batches = [task.draw_to_calibrate(rng) for _ in range(2 if options.small else 8)]
    prefix = options.out.with_name(f"{options.out.stem}_{name}")

    def score(title: str, model: nnx.Module) -> None:
        scores[title] = task.score(functools.partial(predict, model))
        print(f"{title:<28}{scores[title]:8.3f}", flush=True)

    def calibrated(bits: int, keywords: dict[str, Any]) -> nnx.Module:
        model = quantize_model(task.model, weight_bits=bits, **keywords)
        if not options.small:
            calibrate(model, batches, method="minmax")
            score(f"{bits} bits, min-max", model)
        calibrate(model, batches)
        score(f"{bits} bits, calibrated", model)
        return model

    print(f"The {task.measure} of {name}, on held-out data:")
    score("float32", task.model)
    at_8_bits = calibrated(8, task.at_8_bits)
    student = calibrated(options.bits, task.at_few_bits)
    losses = distil(student, task, task.steps if options.steps is None else options.steps)
    score(f"{options.bits} bits, fine-tuned", student)
    print(f"\n{quantization_report(student)}\n")

    layers = export_quantized(student)
    arrays = {f"{path}.{key}": v for path, own in layers.items() for key, v in own.items()}
    np.savez(f"{prefix}.npz", **arrays)  # type: ignore[arg-type]
    models = {"float32": task.model, "8_bits": at_8_bits, f"{options.bits}_bits": student}
    if options.small:
        chosen = f"{8 if task.tries_8_bits else options.bits}_bits"
        models = {chosen: models[chosen]}
    deployment.compare(models, task, batches[0], prefix)
    return scores, losses


def main() -> None:
    parser, options = parse_options()
    names = [options.model] if options.model else list(TASKS)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    figure = Figure((11, 4 * len(names)), layout="constrained")
    for name, row in zip(names, figure.subfigures(len(names), squeeze=False).flat, strict=True):
        try:
            task = TASKS[name](options.small)
        except OSError as error:
            parser.error(f"cannot download {name} from Hugging Face: {error}")
        row.suptitle(name)
        draw(row, task.measure, *quantise_and_deploy(name, task, options))
    command.save(figure, options.out)


if __name__ == "__main__":
    main()
