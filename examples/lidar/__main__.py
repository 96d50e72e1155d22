"""Trains an octree UNet to tell ground from objects, and draws its prediction beside the truth."""

import argparse
import pathlib
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from examples import command
from examples.lidar import crops, scans, training


def parse_arguments() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = command.parser(__doc__, "lidar")
    add = parser.add_argument
    about = "labelled .npz, .ply, .las or .laz clouds with z up; without it, a small depth scan"
    add("folder", nargs="?", type=pathlib.Path, help=about)
    about = "the files to test on, without their endings (default: every fourth, from the last)"
    add("--hold-out", nargs="+", metavar="NAME", help=about)
    add("--steps", type=command.count, help="default: 2000, or 150 without a folder")
    add(
        "--voxel",
        type=float,
        help="its side, in the clouds' units (default: 1, or the checkpoint's)",
    )
    add("--ground-label", type=int, help="default: 1, or 2 in a LAS classification")
    about = "the field that holds the labels (default: classification, labels, label or class)"
    add("--label-field", metavar="NAME", help=about)
    add("--restore", type=pathlib.Path, help="a checkpoint to test, instead of training")
    return parser, parser.parse_args()


def draw(tested: Sequence[scans.Scan], predictions: Sequence[np.ndarray]) -> Figure:
    figure = Figure((3.2 * len(tested) + 0.5, 6.8), layout="constrained")
    grid = figure.subplots(2, len(tested), squeeze=False)
    for column, scan, predicted in zip(grid.T, tested, predictions, strict=True):
        # From above, the highest last, and no more points than can be seen.
        order = np.argsort(scan.points[:, 2])[:: len(scan.points) // 100_000 + 1]
        score = f"predicted, {np.mean(predicted == scan.ground):.1%} right"
        for axes, ground, title in zip(
            column, (scan.ground, predicted), (scan.name, score), strict=True
        ):
            colours = np.where(ground[order], "burlywood", "darkgreen")
            axes.scatter(*scan.points[order, :2].T, s=9e4 / max(len(order), 9000), c=colours, lw=0)
            axes.set(title=title, aspect="equal", xticks=[], yticks=[])
    figure.suptitle("Ground (tan) and objects (green)")
    return figure


def main() -> None:
    parser, options = parse_arguments()
    steps, voxel, size = (2000, 1.0, 8000) if options.folder else (150, 0.02, 2000)
    model = training.make_model()
    if options.restore:
        try:
            voxel = training.restore(model, options.restore)
        except (OSError, ValueError) as error:
            parser.error(f"cannot restore {options.restore}: {error}")
    voxel = voxel if options.voxel is None else options.voxel
    if not 0 < voxel < np.inf:
        parser.error(f"--voxel must be positive, got {voxel}")
    try:
        found = (
            scans.read_folder(options.folder, options.ground_label, options.label_field)
            if options.folder
            else scans.depth_scan()
        )
    except scans.ScanError as error:
        parser.error(str(error))
    tiles = [crops.Tile(scan, voxel, size) for scan in found]
    names = [scan.name for scan in found]
    held_out = options.hold_out or names[::-4]
    if unknown := [name for name in held_out if name not in names]:
        parser.error(
            f"--hold-out names {', '.join(unknown)}, but the clouds are {', '.join(names)}"
        )
    tested = [tile for tile in tiles if tile.scan.name in held_out]
    if len(tested) == len(tiles) and not options.restore:
        parser.error(f"no cloud is left to train on, with {', '.join(held_out)} held out")

    if not options.restore:
        training.train(model, [t for t in tiles if t not in tested], options.steps or steps, size)
        training.save(model, voxel, path := options.out.with_name(f"{options.out.stem}_checkpoint"))
        print(f"Saved {path}")

    predictions = training.predict(model, tested, size)
    right = [own == tile.scan.ground for own, tile in zip(predictions, tested, strict=True)]
    for tile, own in zip(tested, right, strict=True):
        print(f"  {tile.scan.name}: {own.mean():.1%} of {len(own)} points")
    print(f"Held-out point accuracy: {np.concatenate(right).mean():.1%}")
    command.save(draw([tile.scan for tile in tested[:6]], predictions[:6]), options.out)


if __name__ == "__main__":
    main()
