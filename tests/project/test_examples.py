"""Each example runs, reaches its result and draws it."""

import numpy as np

from tests.project.running import numbers, run_example
from tests.support.processes import run_python


def test_the_quickstart_learns():
    output = run_python("-m", "examples.quickstart").stdout
    errors = numbers(r"error (\S+) -> (\S+)", output)
    assert len(errors) == 5 and (errors[:, 1] < errors[:, 0] / 3).all()
    assert "the gradient follows the mask: True" in output


def test_boxes_reach_their_target(tmp_path):
    output = run_example(tmp_path, "boxes")
    ((before, after),) = numbers(r"(\S+) before, (\S+) after", output)
    assert before < 0.8 and after > 0.9 and "32 candidates, 4 kept" in output


def test_four_bits_are_within_a_point_of_float_and_export_exactly(tmp_path):
    output = run_example(tmp_path, "quantize", "--bits", "4")
    (baseline,) = numbers(r"float32: (\S+)%", output)
    ((trained, exported),) = numbers(r"^ +4 +\S+% +(\S+)% +(\S+)%", output)
    assert baseline > 97 and trained > baseline - 1 and exported == trained
    with np.load(tmp_path / "new" / "picture_4_bits.npz") as arrays:
        assert set(np.unique(arrays["head.codes"])) <= set(range(-8, 8))


def test_the_diffusion_blocks_train_as_plain_flaxs_do(tmp_path):
    ours, plain = numbers(
        r"loss (\S+) -> (\S+)", run_example(tmp_path, "diffusion", "--size", "16", optimised=False)
    )
    assert ours[1] < ours[0]
    np.testing.assert_allclose(ours, plain, rtol=1e-3)


def test_the_diffusion_example_names_a_file_that_it_cannot_read(tmp_path):
    (path := tmp_path / "weights.safetensors").write_text("not weights")
    result = run_python("-m", "examples.diffusion", "--weights", path, check=False)
    assert result.returncode == 2 and f"cannot load {path}" in result.stderr


def test_completed_shapes_are_nearer_the_truth_than_their_parts(tmp_path):
    output = run_example(tmp_path, "completion", "--small", "--steps", "300")
    ((seen, completed),) = numbers(r"(\S+) seen, (\S+) completed", output)
    assert completed > seen + 0.1


def test_the_segmenter_learns_on_two_devices_compiles_once_and_restores(tmp_path):
    log = tmp_path / "compiled"
    dump = f"--xla_dump_to={log} --xla_dump_hlo_as_text --xla_dump_hlo_module_re=train_step"
    # A program that came from the cache would not be dumped.
    variables = {"JAX_NUM_CPU_DEVICES": "2", "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    output = run_example(tmp_path, "lidar", "--steps", "60", flags=dump, **variables)
    (accuracy,) = numbers(r"accuracy: (\S+)%", output)
    assert accuracy > 90
    (program,) = log.glob("*.before_optimizations.txt")
    assert "num_partitions=2" in program.read_text()
    restored = run_example(tmp_path, "lidar", "--restore", tmp_path / "new" / "picture_checkpoint")
    assert numbers(r"accuracy: (\S+)%", restored) == accuracy
