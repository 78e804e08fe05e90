"""Text for a terminal, which may know only ASCII."""

import sys

from meshpar.pictures.markup import printable


def encodable(text: str) -> str:
    """Spells out the characters that standard output cannot take. meshpar's own are all ASCII."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text if text.isascii() else text.encode(encoding, "backslashreplace").decode(encoding)


def one_line(text: str) -> str:
    return encodable(printable(text))
