"""Renders the HTML templates in `templates/`."""

from base64 import b64encode

from jinja2 import Environment, PackageLoader, StrictUndefined

_environment = Environment(
    loader=PackageLoader("fedslim_app.reports"),
    autoescape=True,  # unconditional: select_autoescape would not match the suffix .md
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    optimized=False,  # a process renders most templates once
)
_environment.filters["png_data_uri"] = lambda png: f"data:image/png;base64,{b64encode(png).decode()}"


def render_template(name: str, **context: object) -> str:
    """Renders `templates/{name}.html.md`, with every value of `context` HTML-escaped."""
    return _environment.get_template(f"{name}.html.md").render(context)
