"""Loads a saved SmolLM2, and streams its answer to a prompt."""

import argparse
import pathlib
import time

from flax import nnx
from tokenizers import Tokenizer

from examples import command
from examples.chat.decoding import Decoder
from examples.pretrained import smollm
from examples.pretrained.smollm_model import SmolLm
from jax_ops.nnx import load_quantized

DEFAULT_FILE = pathlib.Path("build", "examples", "smollm2.safetensors")
DEFAULT_PROMPT = "Why is the sky blue?"
END_OF_TURN, LONGEST_TEXT = "<|im_end|>", 8192


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="?", default=DEFAULT_PROMPT, help=f"(default: {DEFAULT_PROMPT})")
    add("--file", type=pathlib.Path, default=DEFAULT_FILE, help=f"(default: {DEFAULT_FILE})")
    add("--tokens", type=command.count, default=128, help="the most to generate (default: 128)")
    add("--compare", action="store_true", help="also let the float model answer")


def encode(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[int]:
    """The prompt, as a turn of the dialogues on which the model was tuned."""
    turn = f"<|im_start|>user\n{options.prompt}{END_OF_TURN}\n<|im_start|>assistant\n"
    try:
        turn.encode()
        prompt = smollm.load_tokenizer().encode(turn).ids
    except UnicodeEncodeError:
        parser.error("the prompt has bytes that are not text in this terminal's encoding")
    except OSError as error:
        parser.error(f"cannot download the tokeniser from Hugging Face: {error}")
    if (length := len(prompt) + options.tokens) > LONGEST_TEXT:
        parser.error(f"the prompt and its answer may have {LONGEST_TEXT} tokens, got {length}")
    return prompt


def stream(model: SmolLm, tokenizer: Tokenizer, prompt: list[int], most_tokens: int) -> None:
    decoder, end = Decoder(model, len(prompt), most_tokens), tokenizer.token_to_id(END_OF_TURN)
    times, answer, shown = [time.perf_counter()], [], 0
    for token in decoder.generate(prompt):
        times.append(time.perf_counter())
        if token == end:
            break
        answer.append(token)
        # A token may end in the middle of a character, which must wait for the rest.
        text = tokenizer.decode(answer).rstrip("\N{REPLACEMENT CHARACTER}")
        print(text[shown:], end="", flush=True)
        shown = len(text)
    print(f"\n\nThe first token took {1e3 * (times[1] - times[0]):.0f} ms", end="")
    if later := len(times) - 2:
        print(f", and {later} more came at {later / (times[-1] - times[1]):.1f} a second", end="")
    print(".\n")


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.chat.answer", description=__doc__)
    add_arguments(parser)
    options = parser.parse_args()
    prompt, tokenizer = encode(parser, options), smollm.load_tokenizer()
    try:
        model = load_quantized(nnx.eval_shape(lambda: SmolLm(nnx.Rngs(0))), options.file)
    except (OSError, ValueError) as error:
        parser.error(f"{error}. `python -m examples.chat` writes that file")
    print(f"From {options.file}, of {options.file.stat().st_size / 1e6:.1f} MB:\n", flush=True)
    stream(model, tokenizer, prompt, options.tokens)
    if options.compare:
        print("In float32:\n", flush=True)
        stream(smollm.load_model(), tokenizer, prompt, options.tokens)


if __name__ == "__main__":
    main()
