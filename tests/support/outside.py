"""What the tests take from outside the project: libraries to compare with, and published models."""

import pytest

from benchmarks.harness import peers


def peer(name):
    """A library to test against. Without it the test is skipped."""
    if (module := peers.load(name)) is None:
        pytest.skip(f"{name} is not installed; see `make peers`")
    return module


def published(repository, file):
    """The path of a file from Hugging Face. The test is skipped only if the hub does not answer.

    A wrong name, a refusal or a full disk is a failure.
    """
    hub = pytest.importorskip("huggingface_hub", reason="the extra pretrained is not installed")
    try:
        return hub.hf_hub_download(repository, file)
    except hub.errors.LocalEntryNotFoundError:
        pytest.skip(f"cannot reach Hugging Face for {repository}")
