"""Writes docs/reference.md from the settings, and from the API's signatures and docstrings."""

import inspect
import re
from annotationlib import Format, get_annotations
from collections.abc import Iterator
from pathlib import Path

import fedslim
from fedslim.cli.listing import iter_sections

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
INTRODUCTION = """# Reference

`make reference` writes this page from the code. `fedslim list` prints its first part. A setting is shown
with its default, and one with nothing after the `=` is unset.
"""


def _format_entries(name: str, item: object) -> Iterator[str]:
    """Yields the Markdown entry of a function or class, and then those of its public methods."""
    heading = name
    if inspect.isfunction(item):
        parameters = inspect.signature(item, annotation_format=Format.STRING).parameters.values()
        heading += str(
            inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"])
        )
    text = re.sub(r"(?m)^    (\**\w+):", r"- `\1`:", inspect.getdoc(item) or "").replace("Args:\n", "")
    annotations = get_annotations(item, format=Format.STRING) if inspect.isclass(item) else {}
    fields = [f"`{field}`" for field in annotations]
    yield f"### `{heading}`\n\n{text}\n" + (f"\nIts fields are {', '.join(fields)}.\n" if fields else "")
    for method_name, method in vars(item).items() if inspect.isclass(item) else ():
        if inspect.isfunction(method) and method.__doc__ and not method_name.startswith("_"):
            yield from _format_entries(f"{name}.{method_name}", method)


def render_reference() -> str:
    """Returns the Markdown of docs/reference.md."""
    parts = [INTRODUCTION]
    for title, rows in iter_sections():
        lines = (f"| `{name}` | {text.replace('|', '/')} |\n" for name, text in rows.items())
        parts.append(f"## {title}\n\n| Name | Meaning |\n|---|---|\n{''.join(lines)}")
    parts.append("## Python\n")
    parts += [
        entry
        for name in fedslim.__all__
        for entry in _format_entries(f"fedslim.{name}", getattr(fedslim, name))
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render_reference(), "utf-8")
