"""The training text that the examples share: a file of yours, or Python's documentation."""

import os
import re
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

from charset_normalizer import from_bytes

ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def read_text(path: str | os.PathLike[str] | None, min_chars: int = 1) -> str:
    """Return the text at `path`, or Python's own documentation for `None`.

    The result does not depend on how the file was saved: line ends become "\\n", accents are
    composed, and a byte-order mark is dropped. A file that is missing, is not text, or has
    fewer than `min_chars` characters ends the program with one line that says so.
    """
    if path is None:
        name, text = "Python's documentation", "\n".join(topics.values())
    else:
        name, text = str(path), _decode(Path(path).expanduser())
    text = unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text))
    if not text.strip():
        raise SystemExit(f"{name} is empty: pass a file with some text in it.")
    if len(text) < min_chars:
        raise SystemExit(
            f"{name} is too short: it has {len(text):,} characters and {min_chars:,} are needed."
        )
    return text


def _decode(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}.") from None
    match = from_bytes(data, cp_isolation=ENCODINGS, preemptive_behaviour=False).best()
    if match is None or "\0" in str(match):
        raise SystemExit(f"Cannot decode {path} as text: save it as plain text in UTF-8.")
    return str(match)
