"""Command lines of sizes and an output folder, refused before any work if they are bad."""

import argparse
import tempfile
from pathlib import Path

import torch


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of at least 1")
    return int(text)


def device(text: str) -> torch.device:
    try:
        return torch.zeros(1, device=text).device
    except (RuntimeError, AssertionError, ImportError):  # each backend fails in its own way
        raise argparse.ArgumentTypeError(f"torch finds no device {text} here") from None


def folder(text: str) -> Path:
    path = Path(text).expanduser()
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        message = f"cannot write into a folder {path}: {error.strerror}"
        raise argparse.ArgumentTypeError(message) from None
    return path


def parser(description: str, out: str = "out", **sizes: int) -> argparse.ArgumentParser:
    """A parser with `--out`, and an option for each of `sizes`, which gives the defaults."""
    made = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, default in sizes.items():
        flag = f"--{name.replace('_', '-')}"
        made.add_argument(flag, type=positive, default=default, help=f"default: {default}")
    made.add_argument("--out", type=folder, default=out, help=f"a folder; default: {out}")
    return made
