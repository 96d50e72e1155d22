"""The contract that every op keeps, on its kernel and on its plain-JAX twin.

Every result is compared with the NumPy reference of the op's entry in tests/support/ops/.
"""
