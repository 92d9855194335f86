"""What the examples that tune a pretrained model share: their options, and loading."""

import argparse

import torch
from textfile import read_text
from transformers import AutoModelForCausalLM, AutoTokenizer


def parser(doc: str, steps: int, length: int, learning_rate: float) -> argparse.ArgumentParser:
    """A parser with the shared options. The arguments give their defaults."""
    made = argparse.ArgumentParser(description=doc.partition("\n")[0])
    made.add_argument("text", nargs="?", help="a text file (default: Python's documentation)")
    made.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    made.add_argument("--steps", type=int, default=steps)
    made.add_argument("--length", type=int, default=length, help="tokens in a passage")
    made.add_argument("--learning-rate", type=float, default=learning_rate)
    return made


def load(args: argparse.Namespace):
    """The tokenizer, the model and the text's token ids."""
    text = read_text(args.text)
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    except OSError as error:
        raise SystemExit(f"Cannot load {args.model}: {str(error).splitlines()[0]}") from None
    if args.length > (longest := model.config.max_position_embeddings):
        raise SystemExit(f"{args.model} takes a --length of at most {longest}.")
    return tokenizer, model, torch.tensor(tokenizer(text, verbose=False)["input_ids"])
