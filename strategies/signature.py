"""Derives a method's constructor signature from its `Settings`, so that each default is written once."""

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any, Protocol

from strategies.settings import MethodSettings


class HasSettings[**P](Protocol):
    """Lets a type checker bind `P` to the fields of a method's `Settings`."""

    @property
    def Settings(self) -> Callable[P, Any]:
        """The settings class, viewed as its constructor."""


def build_initializer(method_class: Any) -> Callable[..., None]:
    """Returns an `__init__` whose signature and docstring list the settings that `method_class` reads.

    The method's specific settings come first, and then those of every method.
    """
    settings_class: type[MethodSettings] = method_class.Settings
    defaults = settings_class.model_construct(None, **settings_class.defaults)
    keys = defaults.replace(model="lt").get_effective_keys()  # only an LT model reads the `lt-` keys
    fields = {name: field for name, field in settings_class.model_fields.items() if field.alias in keys}
    parameters = [
        Parameter(
            name,
            Parameter.KEYWORD_ONLY,
            default=getattr(defaults, name, Parameter.empty),
            annotation=field.annotation,
        )
        for name, field in sorted(fields.items(), key=lambda item: item[0] in MethodSettings.model_fields)
    ]

    def __init__(self: Any, **settings: object) -> None:
        super(method_class, self).__init__(**settings)

    descriptions = [f"{item.name}: {fields[item.name].description or ''}" for item in parameters]
    __init__.__doc__ = "\n    ".join(["Takes the method's settings.\n\nArgs:", *descriptions])
    instance = Parameter("self", Parameter.POSITIONAL_OR_KEYWORD)
    vars(__init__)["__signature__"] = Signature([instance, *parameters], return_annotation=None)
    return __init__
