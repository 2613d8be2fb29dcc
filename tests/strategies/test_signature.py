"""A method's settings in its constructor's signature."""

import inspect
import pydoc

import pytest
from pydantic import Field

import strategies
from strategies.registry import METHODS, load_method_class
from tasks.errors import FedslimError


@pytest.mark.parametrize("name", METHODS)
def test_signature_shows_defaults_that_method_uses(name):
    method_class = load_method_class(name)
    parameters = inspect.signature(method_class).parameters
    settings = method_class(data="recordings").settings  # a scenario would change some defaults
    assert {key.replace("-", "_") for key in settings.get_effective_keys()} <= parameters.keys()
    for key in parameters.keys() - {"data", "student", "student_keys"}:
        assert parameters[key].default == getattr(settings, key), key


def test_signature_lists_specific_settings_first_and_omits_ignored_ones():
    names = list(inspect.signature(strategies.FedProx).parameters)
    assert names[:3] == ["server_steps", "use_calibration", "proximal_mu"] and "temperature" not in names
    assert "local_epochs" not in inspect.signature(strategies.CalibrationOnly).parameters
    with pytest.raises(FedslimError, match=r"FedProx.*`temperature`"):
        strategies.FedProx(temperature=2)


def test_help_describes_settings_of_user_method():
    class SmoothedSettings(strategies.MethodSettings):
        smoothing: float = Field(default=0.1, description="Label smoothing")

    class Smoothed(strategies.Method):
        Settings = SmoothedSettings

    text = pydoc.plain(pydoc.render_doc(Smoothed))
    assert "smoothing: float = 0.1" in text and "smoothing: Label smoothing" in text


def test_subclass_keeps_its_constructor():
    class Custom(strategies.FedProx):
        def __init__(self, scale=2, **settings):
            super().__init__(proximal_mu=scale, **settings)

    class Derived(Custom):
        pass

    assert list(inspect.signature(Derived).parameters) == ["scale", "settings"]
    assert Derived(3).settings.proximal_mu == 3
