import gzip
import unicodedata

import pytest
from textfile import read_text

TEXT = "Le café était fermé, et Zoë a dû rentrer.\nShe said “never mind” and paid €5.\n" * 3


@pytest.mark.parametrize(
    "data",
    [
        *(TEXT.encode(name) for name in ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        unicodedata.normalize("NFD", TEXT).encode(),
    ],
    ids=["utf-8", "bom", "utf-16", "utf-16-no-bom", "cp1252", "crlf", "cr", "decomposed"],
)
def test_the_way_a_file_was_saved_does_not_matter(tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    assert read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    "text",
    ["a", "日本語のテキスト。\n", "Привет, мир\n", "{}[]();;;+=<>|&\n" * 50, "🙂 ∑ ─┼─\n" * 9],
)
def test_any_utf8_text_is_read_as_written(tmp_path, text):
    (tmp_path / "text").write_bytes(text.encode())
    assert read_text(tmp_path / "text") == text


def test_the_default_is_pythons_documentation():
    assert "assert" in read_text(None, min_chars=100_000)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"short", "has 5 characters and 10 are needed"),
        (gzip.compress(TEXT.encode(), mtime=0), "Cannot decode"),
    ],
    ids=["missing", "empty", "blank", "short", "binary"],
)
def test_a_bad_file_exits_with_one_line(tmp_path, data, cause):
    path = tmp_path / "text"
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(SystemExit, match=cause) as caught:
        read_text(path, min_chars=10)
    assert str(path) in str(caught.value) and "\n" not in str(caught.value)
