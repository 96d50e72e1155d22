"""Quantises SmolLM2 to four bits, saves it, and has a new process answer a prompt from the file."""

import argparse
import pathlib
import subprocess
import sys

from examples.chat import answer
from examples.pretrained import smollm
from examples.pretrained.task import BadData, in_batches
from jax_ops.nnx import fit_rounding, quantize_model, save_quantized


def quantise(options: argparse.Namespace) -> None:
    rows = smollm.load_rows(options.text, small=False)
    model = quantize_model(smollm.load_model(), weight_bits=4)
    if not options.quick:
        print(f"Fitting the codes on {rows.seen.size:,} tokens of {rows.source}.", flush=True)
        fit_rounding(model, in_batches(rows.seen, smollm.BATCH_SIZE))
    save_quantized(model, options.file)


def main() -> int:
    parser = argparse.ArgumentParser("python -m examples.chat", description=__doc__)
    answer.add_arguments(parser)
    parser.add_argument("--text", type=pathlib.Path, metavar="FILE", help="to fit on, in UTF-8")
    parser.add_argument("--quick", action="store_true", help="skip the fit, for worse answers")
    options = parser.parse_args()
    answer.encode(parser, options)  # A bad prompt should not wait for the fit.
    try:
        options.file.parent.mkdir(parents=True, exist_ok=True)
        quantise(options)
    except (BadData, OSError) as error:
        parser.error(str(error))
    arguments = [f"--file={options.file}", f"--tokens={options.tokens}"]
    arguments += ["--compare"] * options.compare
    print("For further prompts, run `python -m examples.chat.answer PROMPT`.", flush=True)
    return subprocess.call(
        [sys.executable, "-m", answer.__name__, *arguments, "--", options.prompt]
    )


if __name__ == "__main__":
    sys.exit(main())
