"""Samples from a language model, and prints the text as it is drawn.

gru-research generate --workdir=runs/lm --prompt="the market" --length=100 --temperature=0.8
"""

from absl import flags as absl_flags

from gru_research.cli import options


def define(flags: absl_flags.FlagValues) -> None:
    """Adds this verb's flags."""
    options.define_run_flags(flags)
    absl_flags.DEFINE_string("prompt", "", "The text to continue.", flag_values=flags)
    absl_flags.DEFINE_integer("length", 200, "How many pieces to draw.", lower_bound=0, flag_values=flags)
    absl_flags.DEFINE_float("temperature", 1.0, "Divides the logits. 0: take the likeliest.", 0, flag_values=flags)
    absl_flags.DEFINE_integer("seed", 0, "The same seed gives the same text.", lower_bound=0, flag_values=flags)


def run(flags: absl_flags.FlagValues, arguments: list[str]) -> None:
    """Prints the prompt and what follows it."""
    pieces = options.load_run(flags, "generate").stream(flags.prompt, flags.length, flags.temperature, flags.seed)
    print(flags.prompt, end="")
    for piece in pieces:
        print(piece, end="", flush=True)
    print()
