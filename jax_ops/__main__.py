"""`python -m jax_ops`: runs every op forward and backward, and checks it against plain JAX."""

import argparse
import sys

from jax_ops import _self_check

if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m jax_ops", description=__doc__).parse_args()
    sys.exit(_self_check.main())
