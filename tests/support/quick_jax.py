"""Makes JAX trace, lower and compile sooner, which is where most of the tests' time goes."""

import atexit
import functools
import gc
import hashlib
import itertools
import os
import threading

import jax
from jax._src.interpreters import mlir

from tests.support.builds import ROOT

IS_OLDEST_JAX = jax.__version__.startswith("0.10.")

# Each of XLA's flags has its value in the tests, and then the default that users get.
# Splitting a small program among threads costs more than it saves.
XLA_FLAGS = {"xla_cpu_parallel_codegen_split_count": (1, 32)}
if IS_OLDEST_JAX:  # Its older emitters compile in half the time.
    XLA_FLAGS["xla_cpu_use_fusion_emitters"] = False, True

PROGRAMS_PER_CONTEXT = 100


def set_xla_flags():
    """A subprocess gets the user's flags back, unless it asks for these."""
    os.environ["JAX_OPS_USER_XLA_FLAGS"] = given = os.environ.get("XLA_FLAGS", "")
    quick = (f"--{name}={str(value).lower()}" for name, (value, _) in XLA_FLAGS.items())
    os.environ["XLA_FLAGS"] = " ".join([given, *quick]).strip()


def share_compiled_programs():
    """Among all test processes.

    A sharded program's key does not cover the code that builds its shards, so the folder changes
    with that code.
    """
    call_layer = b"".join(path.read_bytes() for path in sorted(ROOT.glob("jax_ops/_core/ffi/*.py")))
    cache = ROOT / "build" / "xla-cache" / hashlib.sha256(call_layer).hexdigest()[:12]
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def reuse_mlir_contexts():
    """JAX 0.10 loads MLIR's dialects again for every program. JAX 0.12 reuses them by itself.

    A context keeps every constant that it has seen, so it is replaced now and then.
    """
    make_context, programs = mlir.make_ir_context, itertools.count()

    @functools.lru_cache(maxsize=8)
    def context_of(thread, generation):
        return make_context()

    def reused_context():
        return context_of(threading.get_ident(), next(programs) // PROGRAMS_PER_CONTEXT)

    mlir.make_ir_context = reused_context


def speed_up_tracing():
    """None of this changes a result, so the examples and the docs' code get it too."""
    if IS_OLDEST_JAX:
        reuse_mlir_contexts()
    # These two save a tenth of the time.
    gc.set_threshold(200_000, 20, 100)
    jax.config.update("jax_include_full_tracebacks_in_locations", False)
    # A process would otherwise spend seconds on collecting JAX's caches as it ends.
    atexit.register(gc.freeze)


def configure():
    set_xla_flags()
    share_compiled_programs()
    speed_up_tracing()
    # In the processes that start from here, idle threads must not spin on a core that a test needs.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
