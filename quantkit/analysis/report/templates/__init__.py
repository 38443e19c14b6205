"""The report's templates. Everything that they insert is escaped, so names from a model or a path stay text."""

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup


def _spelled_out(value: object) -> object:
    """Control characters and direction marks would still act on the text around them."""
    if isinstance(value, Markup):
        return value
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))


TEMPLATES = Environment(
    loader=PackageLoader(__name__, "."),
    autoescape=True,
    finalize=_spelled_out,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
