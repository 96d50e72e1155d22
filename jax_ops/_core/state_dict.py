"""Reading torch's state dicts, without importing torch."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax_ops._core.checks import Checks, from_tensor


def parse_mapping(check: Checks, name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        check.refuse(name, "be a mapping", type(value).__name__, TypeError)
    if odd := [key for key in value if not isinstance(key, str)]:
        check.refuse(name, "have str keys", repr(odd[0]), TypeError)
    return value


def entries_under(check: Checks, state_dict: Any, prefix: Any) -> tuple[str, dict[str, Any]]:
    """The prefix with its dot, and the entries that have it, by the rest of their names."""
    parse_mapping(check, "state_dict", state_dict)
    if not isinstance(prefix, str):
        check.refuse("prefix", "be a str", repr(prefix), TypeError)
    prefix = prefix.removesuffix(".") + "." if prefix else ""
    keys = (key for key in state_dict if key.startswith(prefix))
    return prefix, {key.removeprefix(prefix): from_tensor(state_dict[key]) for key in keys}


def refuse_resampling_block(check: Checks, state_dict: Any, prefix: str) -> None:
    """diffusers' `up` and `down` have no weights, but torch's state dict lists every submodule."""
    submodules = getattr(state_dict, "_metadata", None) or ()
    for option in ("up", "down"):
        if f"{prefix}{option}sample" in submodules:
            expected = "be a block that does not resample (build others from GroupNormSiLU)"
            check.refuse(prefix[:-1] or "state_dict", expected, f"one with {option}=True")


def check_names(check: Checks, what: str, wanted: Sequence[str], given: Sequence[str]) -> None:
    faults = {
        "missing": [name for name in wanted if name not in given],
        "left over": [name for name in given if name not in wanted],
    }
    if lists := [f"{kind}: {_abridged(names)}" for kind, names in faults.items() if names]:
        raise ValueError(f"{check.op}: the entries must be {what}; {'; '.join(lists)}")


def _abridged(names: list[str]) -> str:
    """A wrong prefix leaves a whole model over."""
    return ", ".join(names[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")
