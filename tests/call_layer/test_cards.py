"""The choice between kernels and plain JAX on a GPU, with a stand-in for the driver's answers."""

import types

import jax
import numpy as np
import pytest

import jax_ops
from jax_ops import _self_check
from jax_ops._core.ffi import backends, cards
from tests.support import skips
from tests.support.kernels import kernel_calls, register_emulator

H100, T4 = ("NVIDIA H100", "9.0"), ("Tesla T4", "7.5")
NO_CODE, OLD_DRIVER = "cudaErrorNoKernelImageForDevice", "cudaErrorInsufficientDriver"


def forget_answers():
    cards._ask_the_driver.cache_clear()
    cards.warn_of_plain_jax.cache_clear()


@pytest.fixture
def machine(monkeypatch):
    """Takes each card's name, capability and outcome. The emulator's module sizes the scratch."""

    def install(*answers, driver=13000):
        emulator = register_emulator().module
        module = types.SimpleNamespace(
            handlers=emulator.handlers,
            scratch_bytes=emulator.scratch_bytes,
            architectures="80-real, 90",
            driver_version=lambda: driver,
            runtime_version=lambda: 13010,
            try_card=lambda ordinal: (answers[ordinal][2], "something else"),
        )
        found = [
            types.SimpleNamespace(
                id=index, local_hardware_id=index, device_kind=name, compute_capability=capability
            )
            for index, (name, capability, _) in enumerate(answers)
        ]
        monkeypatch.setitem(backends.BACKENDS, "cuda", backends.Backend("CUDA", module, "jax_ops_"))
        monkeypatch.setattr(cards, "local_cards", lambda: found)

    forget_answers()
    yield install
    forget_answers()


def quantiser(implementation="auto"):
    return jax.jit(lambda x: jax_ops.lsq(x, 1, qmin=0, qmax=3, implementation=implementation))


def lowered_calls(implementation="auto", platform="cuda"):
    traced = quantiser(implementation).trace(np.ones(3, np.float32))
    return kernel_calls(traced.lower(lowering_platforms=(platform,)).as_text())


def assert_falls_back(message):
    with pytest.warns(UserWarning, match=f"{message}.* plain JAX"):
        assert lowered_calls() == []
    assert lowered_calls() == lowered_calls("xla") == []  # A second warning would be an error.
    with pytest.raises(ValueError, match=f"must be 'auto' or 'xla' on cuda.*{message}"):
        lowered_calls("ffi")
    assert lowered_calls(platform="cpu") == ["lsq_forward"]


@pytest.mark.parametrize("answers", [[], [(*H100, "cudaSuccess"), (*T4, "cudaSuccess")]], ids=len)
def test_the_kernels_are_used_on_cards_that_take_them_and_without_a_card(answers, machine):
    machine(*answers)
    assert lowered_calls() == lowered_calls("ffi") == ["lsq_forward"]


@pytest.mark.parametrize(
    ("answers", "driver", "message"),
    [
        ([(*T4, NO_CODE)], 13000, "Tesla T4.* has 80-real, 90. .*ARCHITECTURES=75 pip"),
        ([(*H100, "cudaSuccess"), (*T4, NO_CODE)], 13000, "Tesla T4"),
        ([(*H100, OLD_DRIVER)], 12040, "CUDA 12.4, .* uses 13.1. .* 580 .*nvcc of CUDA 12"),
        ([("Tesla V100", "7.0", OLD_DRIVER)], 12040, "sm_70 card, and they need sm_75"),
        (
            [("RTX 5090", "12.0", "cudaErrorUnsupportedPtxVersion")],
            13000,
            "only PTX for sm_120.* CUDA 13.0, .*ARCHITECTURES=120 pip",
        ),
        ([(*H100, "cudaErrorUnknown")], 13000, "H100. CUDA says: something else"),
    ],
)
def test_a_refusal_warns_once_or_raises_but_leaves_an_export_alone(
    answers, driver, message, machine
):
    machine(*answers, driver=driver)
    export = jax.export.export(
        quantiser(), platforms=["cuda"], disabled_checks=jax_ops.export_checks()
    )
    assert kernel_calls(export(np.ones(3, np.float32)).mlir_module()) == ["lsq_forward"]
    assert_falls_back(message)


def test_a_build_without_cuda_kernels(machine, monkeypatch):
    monkeypatch.delitem(backends.BACKENDS, "cuda", raising=False)
    assert_falls_back("no CUDA kernels")


def test_the_self_check_names_card_driver_runtime_and_cause(machine, monkeypatch, capsys):
    machine((*H100, OLD_DRIVER), driver=12040)
    monkeypatch.setattr(_self_check, "trials", list)
    _self_check.main()
    printed = capsys.readouterr().out
    for part in ("NVIDIA H100, sm_90", "Driver: for CUDA 12.4", "Runtime: CUDA 13.1", "too old"):
        assert part in printed


@pytest.mark.cuda_module
def test_the_real_module_answers_without_a_driver():
    backend = backends.BACKENDS["cuda"]
    if backend.module.driver_version():
        pytest.skip(skips.HAS_A_DRIVER)
    assert backend.module.try_card(0)[0] == OLD_DRIVER
    assert backend.module.runtime_version() >= 12000
    assert "Driver: none" in cards.describe()
