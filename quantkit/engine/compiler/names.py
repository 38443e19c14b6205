"""Users' text as parts of C source."""

import re
import unicodedata


def identifier(stem: str) -> str:
    """The start of names, which a suffix keeps from being keywords. It is none that C or C++ reserves."""
    letters = (char for char in unicodedata.normalize("NFKD", stem) if not unicodedata.combining(char))
    spelled = "".join(char if char.isascii() else f"u{ord(char):04x}" for char in letters)
    name = "_".join(re.findall("[A-Za-z0-9]+", spelled))
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")


def string_literal(text: str) -> str:
    """The text's UTF-8 in ASCII, with nothing that ends a string or a line, or starts a trigraph or a comment."""
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(x) if 32 <= x < 127 and x not in b'"\\?*' else f"\\{x:03o}" for x in data) + '"'


def can_be_included(file_name: str) -> bool:
    """Whether #include can name this file. It has no escapes."""
    return file_name.isprintable() and not re.search(r'["\\]|\?\?', file_name)
