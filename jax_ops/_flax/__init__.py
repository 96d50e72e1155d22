"""What the NNX and Linen layers share. Importing it without Flax says what to install."""

import importlib.util

if importlib.util.find_spec("flax") is None:
    raise ModuleNotFoundError(
        "The layers of jax_ops need Flax. Run `pip install flax`, or install jax_ops[flax].",
        name="flax",
    )
