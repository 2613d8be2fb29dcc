"""The text files of a bundle, as Jinja templates: configs, the start script and systemd units."""

import json


def render_template(name: str, **values: object) -> str:
    """Returns the text of the file `name`, from its template in this directory."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader(__name__, "."),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    # systemd reads JSON's escapes, and also expands %.
    environment.filters["quote_path"] = lambda path: json.dumps(str(path), ensure_ascii=False).replace(
        "%", "%%"
    )
    return environment.get_template(f"{name}.j2").render(values)
