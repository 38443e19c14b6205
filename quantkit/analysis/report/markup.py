"""HTML and SVG by composition. Every string from a model or a path goes in through `text` or as an attribute."""

from html import escape


def text(value: object) -> str:
    """Markup that shows the value as it is, with control characters and direction marks spelled out."""
    return escape("".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value)))


def element(tag: str, *markup: str, **attributes: object) -> str:
    """In attribute names, an underscore stands for a hyphen, and a trailing one is dropped."""
    spelled = "".join(f' {name.rstrip("_").replace("_", "-")}="{text(value)}"' for name, value in attributes.items())
    return f"<{tag}{spelled}>{''.join(markup)}</{tag}>"
