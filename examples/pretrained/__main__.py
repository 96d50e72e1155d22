"""Quantises published models from a few unlabelled samples, and measures what they lose."""

import argparse
import functools
import pathlib
import time
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure, SubFigure
from tqdm import trange

from examples import command
from examples.pretrained import deployment, resnet, smollm
from examples.pretrained.task import BadData, Distance, Task, describe, predict
from jax_ops.nnx import (
    QuantizationReport,
    calibrate,
    export_quantized,
    fit_rounding,
    quantization_report,
    quantize_model,
)

TASKS = {"resnet18": resnet.task, "resnet18-a1": resnet.task, "smollm2": smollm.task}
Scores = dict[str, dict[str, float]]  # By the form of the model, and by the measure.


@nnx.jit(static_argnames="distance")
def train_step(
    student: Any, teacher: Any, optimizer: nnx.Optimizer, batch: np.ndarray, distance: Distance
) -> jax.Array:
    loss, gradients = nnx.value_and_grad(distance)(student, teacher, batch)
    optimizer.update(student, gradients)
    return loss


def distil(student: nnx.Module, task: Task, steps: int) -> None:
    """Trains the weights and steps to give the float model's predictions. It needs no labels."""
    schedule = optax.cosine_decay_schedule(task.learning_rate, steps)
    optimizer = nnx.Optimizer(student, optax.adam(schedule), wrt=nnx.Param)
    rng = np.random.default_rng(0)
    for _ in trange(steps, desc="Fine-tuning", leave=False):
        batch = task.draw_to_train(rng)
        train_step(student, task.model, optimizer, batch, task.distance).block_until_ready()


def quantise(
    name: str, task: Task, options: argparse.Namespace
) -> tuple[Scores, QuantizationReport]:
    """Gives the scores of the model's forms, and the report of the calibrated one."""
    scores: Scores = {}

    def score(title: str, model: nnx.Module, note: str = "") -> None:
        scores[title] = task.score(functools.partial(predict, model))
        print(f"{title:<12}{describe(scores[title])}{note}", flush=True)

    input_bits = task.input_bits if options.input_bits is None else options.input_bits or None
    bits = f"W{options.bits}" + (f"A{input_bits}" if input_bits else "")
    print(f"{name} at {bits}, fitted and measured on {task.source}:")
    score("float32", task.model)
    model = quantize_model(
        task.model, weight_bits=options.bits, input_bits=input_bits, overrides=task.overrides
    )
    model.eval()
    nearest = nnx.clone(model)
    calibrate(nearest, task.seen)
    score("calibrated", nearest)
    report = quantization_report(nearest, task.seen[:1])

    start = time.perf_counter()
    fit_rounding(model, task.seen)
    score("fitted", model, f"  in {time.perf_counter() - start:.0f} s")
    if options.steps:
        distil(model, task, options.steps)
        score("fine-tuned", model)

    prefix = options.out.with_name(f"{options.out.stem}_{name}")
    layers = export_quantized(model)
    arrays = {f"{path}.{key}": v for path, own in layers.items() for key, v in own.items()}
    np.savez(f"{prefix}.npz", **arrays)  # type: ignore[arg-type]
    print(f"{report.share:.1%} of the weights are quantised. Their integers are in {prefix}.npz\n")
    if options.onnx:
        models = {bits: model} if options.small else {"float32": task.model, bits: model}
        deployment.compare(models, task, task.seen[0], prefix)
    return scores, report


def draw(figure: SubFigure, scores: Scores, report: QuantizationReport) -> None:
    forms, layers = figure.subplots(1, 2)
    measure = next(iter(scores["float32"]))
    values = [own[measure] for own in scores.values()]
    forms.bar_label(forms.barh(list(scores), values), fmt="%.3g", padding=3)
    forms.set(xlabel=f"held-out {measure}", xmargin=0.15)
    errors = {row.path: 100 * row.output_error for row in report.layers if row.output_error}
    worst = sorted(errors, key=errors.__getitem__, reverse=True)[:8]
    layers.barh(worst, [errors[path] for path in worst])
    layers.set(xlabel="the largest output errors before fitting, %")
    for axes in (forms, layers):
        axes.invert_yaxis()


def parse_options() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = command.parser(__doc__, "pretrained")
    add, bits = parser.add_argument, range(2, 9)
    add("--model", choices=TASKS, help="(default: resnet18 for images, and smollm2 for text)")
    add("--images", type=pathlib.Path, metavar="FOLDER", help="your own, for the ResNets")
    add("--text", type=pathlib.Path, metavar="FILE", help="your own, in UTF-8, for smollm2")
    add("--bits", type=int, choices=bits, default=4, help="of the weights (default: 4)")
    add("--input-bits", type=int, choices=[0, *bits], help="0 is float (default: 8 in a ResNet)")
    add("--embedding-bits", type=int, choices=bits, default=8, help="of smollm2 (default: 8)")
    add("--steps", type=command.count, help="of fine-tuning after the fit (default: none)")
    add("--onnx", action="store_true", help="also write ONNX files, and score them in onnxruntime")
    add("--small", action="store_true", help="little data, for a quick try")
    options = parser.parse_args()
    if options.model and (options.images if options.model == "smollm2" else options.text):
        parser.error("--images is for the ResNets, and --text for smollm2")
    return parser, options


def main() -> None:
    parser, options = parse_options()
    data = {"resnet18": options.images, "smollm2": options.text}
    with_own_data = [name for name, path in data.items() if path]
    names = [options.model] if options.model else with_own_data or list(data)
    try:
        tasks = {name: TASKS[name](name, options) for name in names}
    except BadData as error:
        parser.error(str(error))
    except OSError as error:
        parser.error(f"cannot download a model from Hugging Face: {error}")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    figure = Figure((11, 4 * len(names)), layout="constrained")
    for name, row in zip(names, figure.subfigures(len(names), squeeze=False).flat, strict=True):
        row.suptitle(name)
        draw(row, *quantise(name, tasks.pop(name), options))
    command.save(figure, options.out)


if __name__ == "__main__":
    main()
