"""The metadata in which a .tflite file says how its inputs and outputs differ from those of its model."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from quantkit.errors import ModelError

LAYOUTS_KEY = "quantkit.layouts.v1"


@dataclass(frozen=True)
class Layout:
    """An image has its order of axes in the `file` and in the `model`, such as "NHWC".

    An output whose size depends on the data is padded along `padded_axis`, and the output `count` has its true size.
    """

    file: str | None = None
    model: str | None = None
    padded_axis: int | None = None
    count: str | None = None

    @property
    def moved(self) -> bool:
        return self.file != self.model


def layouts_record(layouts: Mapping[str, Layout]) -> dict[str, str]:
    """The entry for a file's metadata."""
    fields = {name: asdict(layout).items() for name, layout in layouts.items()}
    stated = {name: {key: entry for key, entry in items if entry is not None} for name, items in fields.items()}
    return {LAYOUTS_KEY: json.dumps(stated)}


def recorded_layouts(metadata: Mapping[str, str]) -> dict[str, Layout]:
    """By the names of the signature. Files of other tools, and of quantkit 0.2, have none."""
    try:
        return {name: Layout(**fields) for name, fields in json.loads(metadata.get(LAYOUTS_KEY, "{}")).items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise ModelError(f"The file's record {LAYOUTS_KEY} is damaged. Download or write the file again.") from error
