"""Installs the package outside the checkout, as a user would, and checks it there."""

import argparse
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib

from tests.support.builds import ROOT
from tests.support.registry import CONTRACT, KERNELS_ONLY

# Fails unless the installed copy is the one in use, has its types, and has CUDA as it should.
_INSPECT = """
import pathlib, sys, jax, jax_ops
folder = pathlib.Path(jax_ops.__file__).parent
assert folder.is_relative_to(sys.prefix) and (folder / "py.typed").exists(), folder
assert any(folder.glob("_cuda.*")) == (sys.argv[1] == "True"), sorted(folder.iterdir())
print("Python", sys.version.split()[0], "with jax", jax.__version__)
"""
# As deep in the source as the Makefile's build, so that ccache finds its objects.
_SHARING_OBJECTS = "--config-settings=build-dir=build/wheel"


class Place:
    """A folder with a virtual environment, and a PATH with or without nvcc."""

    def __init__(self, folder: pathlib.Path, python: str, nvcc: bool) -> None:
        self.folder, self.nvcc = folder, nvcc
        self.variables = {
            name: value
            for name, value in os.environ.items()
            if name != "PYTHONPATH" and not name.startswith(("JAX_OPS_CUDA", "JAX_OPS_EMUL"))
        }
        (folder / "bin").mkdir(parents=True)
        if not nvcc:
            self.variables["PATH"] = os.pathsep.join(map(self._hide_nvcc, os.get_exec_path()))
            for name in ("CUDACXX", "CUDA_PATH"):
                self.variables.pop(name, None)
        subprocess.run([python, "-m", "venv", folder / "venv"], check=True)

    def _hide_nvcc(self, path: str) -> str:
        """The C++ compiler may be in the same folder, so the other programs stay."""
        if not pathlib.Path(path, "nvcc").exists():
            return path
        for program in pathlib.Path(path).iterdir():
            link = self.folder / "bin" / program.name
            if program.name != "nvcc" and not link.is_symlink():
                link.symlink_to(program)
        return str(self.folder / "bin")

    def python(self, *arguments: object, **variables: str) -> None:
        command = [str(self.folder / "venv/bin/python"), *map(str, arguments)]
        subprocess.run(command, cwd=self.folder, env=self.variables | variables, check=True)

    def pip(self, *arguments: object) -> None:
        start = time.monotonic()
        self.python("-m", "pip", "--quiet", "--disable-pip-version-check", *arguments)
        print("pip", *arguments, f"({time.monotonic() - start:.0f} s)", flush=True)

    def install(self, *requirements: object) -> None:
        self.pip("install", "--no-compile", *requirements)

    def build_wheel(self, sdist: pathlib.Path) -> pathlib.Path:
        """A manylinux wheel. auditwheel fails if it needs a library that such a wheel may not."""
        self.pip("wheel", "--no-deps", "--no-cache-dir", _SHARING_OBJECTS, sdist)
        self.install("auditwheel", "patchelf")
        with_patchelf = os.pathsep.join([str(self.folder / "venv/bin"), self.variables["PATH"]])
        plain = next(self.folder.glob("*.whl"))
        self.python("-m", "auditwheel", "repair", "--wheel-dir=repaired", plain, PATH=with_patchelf)
        return next(self.folder.glob("repaired/*manylinux*.whl"))

    def install_wheel(self, wheel: pathlib.Path) -> None:
        """With nothing on the PATH but the environment's own programs, and so no compiler."""
        self.variables["PATH"] = str(self.folder / "venv/bin")
        self.install("--only-binary=:all:", wheel)

    def self_check(self) -> None:
        self.python("-c", _INSPECT, self.nvcc)
        self.python("-m", "jax_ops")


def build_sdist(folder: pathlib.Path) -> pathlib.Path:
    program = "import sys, scikit_build_core.build as b; b.build_sdist(sys.argv[1])"
    subprocess.run([sys.executable, "-c", program, folder], cwd=ROOT, check=True)
    return next(folder.glob("*.tar.gz"))


def check_install(folder: pathlib.Path, python: str) -> None:
    """The sdist, without nvcc, and with the compiler that CXX names."""
    place = Place(folder / "install", python, nvcc=False)
    place.install("--no-cache-dir", build_sdist(folder))
    place.self_check()


def check_cuda(folder: pathlib.Path, python: str) -> None:
    """The sdist, with the nvcc on the PATH."""
    place = Place(folder / "cuda", python, nvcc=True)
    place.install("--no-cache-dir", build_sdist(folder))
    place.self_check()


def check_wheel(folder: pathlib.Path, python: str) -> None:
    """A wheel with every variant, which is kept in dist/."""
    place = Place(folder / "wheel", python, nvcc=bool(shutil.which("nvcc")))
    wheel = place.build_wheel(build_sdist(folder))
    place.install_wheel(wheel)
    place.self_check()
    (ROOT / "dist").mkdir(exist_ok=True)
    print("Wrote", shutil.copy(wheel, ROOT / "dist"))


def check_newest(folder: pathlib.Path, python: str) -> None:
    """One wheel: on the newest JAX, with the newest Flax, and on the oldest JAX."""
    place = Place(folder / "newest", python, nvcc=False)
    wheel = place.build_wheel(build_sdist(folder))
    place.install_wheel(wheel)
    place.self_check()
    # Without the source package beside them, the tests can import only the installed one.
    for name in ("tests", "benchmarks"):
        shutil.copytree(ROOT / name, place.folder / name)
    shutil.copy(ROOT / "pyproject.toml", place.folder)
    place.install("pytest", "pytest-xdist", "flatbuffers", "hypothesis")
    pytest = "-m", "pytest", "-q", "-n", "auto", "--dist", "worksteal"
    chosen = "contract or test_refusal or (test_partitioner and (lsq or not random))"
    if os.environ.get("JAX_OPS_EXHAUSTIVE") != "all":
        # What a change to an op can break is the same under every version of JAX.
        place.variables["JAX_OPS_EXHAUSTIVE"] = "none"
        # So is the kernels' own code. Half precision stays, since the call layer treats it in its
        # own way.
        of_the_kernels = "test_edges or mismatched or (test_every_dtype and not float16)"
        chosen = f"({chosen}) and {KERNELS_ONLY} and not ({of_the_kernels})"
    files = CONTRACT, "tests/call_layer/test_partitioner.py", "tests/call_layer/test_refusal.py"
    # This wheel has no CUDA module.
    place.python(*pytest, *files, "-k", chosen, "-m", "not large and not cuda_module")
    # The fuse pass reads the equations that JAX traces, and those change between versions.
    patterns = (
        f"tests/fuse/test_{kind}.py" for kind in ("convolutions", "norms", "transformations")
    )
    place.python(*pytest, *patterns, "-m", "not cuda_module")

    place.install(f"{wheel}[flax]", "optax", "orbax-checkpoint")  # It may need an earlier JAX.
    place.python(*pytest, "tests/layers/test_layers.py", "tests/quantization/test_steps.py")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (oldest,) = (each for each in project["dependencies"] if each.startswith("jax>="))
    place.pip("uninstall", "--yes", "flax")  # It needs the newer JAX.
    place.install("--no-warn-conflicts", oldest.replace(">=", "=="))
    place.self_check()


def check_routes(folder: pathlib.Path, python: str) -> None:
    """A wheel, an sdist and the last commit, each with and without nvcc."""
    if not shutil.which("nvcc"):
        print("There is no nvcc, so the builds with it are left out.")
    sdist = build_sdist(folder)
    for nvcc in sorted({False, bool(shutil.which("nvcc"))}):
        for route, source in {
            "wheel": sdist,
            "sdist": sdist,
            "git": f"git+{ROOT.as_uri()}",
        }.items():
            print(f"\n{route}, {'with' if nvcc else 'without'} nvcc", flush=True)
            place = Place(folder / f"{route}-{nvcc}", python, nvcc)
            if route == "wheel":
                place.install_wheel(place.build_wheel(sdist))
            else:
                place.install("--no-cache-dir", _SHARING_OBJECTS, source)
            place.self_check()
            shutil.rmtree(place.folder)


def main() -> int:
    checks = {
        "install": check_install,
        "cuda": check_cuda,
        "wheel": check_wheel,
        "newest": check_newest,
        "routes": check_routes,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    about = " ".join(f"{name}: {check.__doc__}" for name, check in checks.items())
    parser.add_argument("check", choices=checks, help=about)
    parser.add_argument("--python", default="python3.12", help="(default: python3.12)")
    options = parser.parse_args()
    if not shutil.which(options.python):
        parser.error(f"there is no {options.python}; name another interpreter with --python")
    with tempfile.TemporaryDirectory() as folder:
        try:
            checks[options.check](pathlib.Path(folder).resolve(), options.python)
        except subprocess.CalledProcessError as error:
            print(f"FAILED: {error}", file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
