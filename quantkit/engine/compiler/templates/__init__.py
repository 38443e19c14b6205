"""The text that the compiler fills in: the entry points in LLVM's language, the header and the check program."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from quantkit.engine.compiler.names import string_literal

SIGNATURE = "/* Written by quantkit compile"
C_TYPES = {
    "bool": "uint8_t",
    "float32": "float",
    "float64": "double",
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}

_TEMPLATES = Environment(
    loader=PackageLoader(__name__, "."),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters |= {
    "c_string": string_literal,
    "c_type": C_TYPES.__getitem__,
    "llvm_string": lambda data: 'c"\\' + data.hex("\\") + '"' if data else "zeroinitializer",
}


def render(template: str, **values: object) -> str:
    """Text from a model or a path must pass through names.py on its way into a template."""
    return _TEMPLATES.get_template(template).render(values, signature=SIGNATURE)
