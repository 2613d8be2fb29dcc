"""`fedslim list`."""

from collections.abc import Iterator, Mapping


def _format_assignment(key: str, value: object) -> str:
    text = str(value).lower() if isinstance(value, bool) else value
    return f"{key}={'' if value is None else text}"


def print_catalogue() -> None:
    """Show the scenarios, data sets, strategies, models, studies and settings."""
    for title, rows in iter_sections():
        width = max(map(len, rows))
        print(title, *(f"  {name:<{width}}  {text}" for name, text in rows.items()), sep="\n", end="\n\n")


def iter_sections() -> Iterator[tuple[str, Mapping[str, str]]]:
    """Yields each kind of name, with a description of every one."""
    from fedslim_app.settings import SECTIONS
    from simulations.studies.study import list_study_names, load_study
    from strategies.registry import METHODS
    from strategies.settings import PRESETS
    from tasks.datasets import list_dataset_names, load_dataset
    from tasks.scenarios import list_scenario_names, load_scenario
    from tasks.settings import LT_KEYS, LT_MODELS, MODELS

    yield ("Scenarios", {name: load_scenario(name).description for name in list_scenario_names()})
    yield ("Data sets", {name: load_dataset(name).credit for name in list_dataset_names()})
    yield ("Strategies", {name: method.summary for name, method in METHODS.items()})
    yield ("Models", MODELS)
    yield ("Studies", {name: load_study(name).description for name in list_study_names()})
    keys_by_method = {
        name: set(method.settings.model_validate({"model": "lt"}).to_run_config())
        for name, method in METHODS.items()
    }
    groups: dict[str, dict[str, str]] = {}
    for field in {
        field.alias: field for section in SECTIONS for field in section.model_fields.values()
    }.values():
        readers = [name for name in METHODS if field.alias in keys_by_method[name]] or list(METHODS)
        if field.alias in LT_KEYS:
            title = f"the models {', '.join(LT_MODELS)}"
        elif len(others := [name for name in METHODS if name not in readers]) < len(readers):
            title = f"every strategy but {', '.join(others)}" if others else "every strategy"
        else:
            title = ", ".join(readers)
        groups.setdefault(title, {})[_format_assignment(str(field.alias), field.default)] = (
            field.description or ""
        )
    for title, rows in groups.items():
        yield (f"Settings (--set KEY=VALUE) of {title}", rows)
    changed_defaults = {**{name: method.settings.defaults for name, method in METHODS.items()}, **PRESETS}
    yield (
        "Defaults that a strategy or preset changes",
        {
            name: " ".join(_format_assignment(*item) for item in defaults.items())
            for name, defaults in changed_defaults.items()
            if defaults
        },
    )
