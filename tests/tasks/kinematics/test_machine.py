import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tasks.errors import FedslimError
from tasks.kinematics.machine import Bearing, parse_bearing, validate_rpm


@given(balls=st.integers(5, 20), fill_ratio=st.floats(0.3, 0.95), angle=st.integers(0, 40))
def test_parse_bearing_derives_consistent_orders_from_geometry(balls, fill_ratio, angle):
    diameter = round(50 * fill_ratio * np.sin(np.pi / balls), 3)
    bearing = parse_bearing(f"balls={balls} ball-diameter={diameter} pitch-diameter=50 angle={angle}")
    assert bearing.outer + bearing.inner == pytest.approx(balls)
    assert bearing.cage * balls == pytest.approx(bearing.outer)
    assert vars(parse_bearing(str(bearing))) == pytest.approx(vars(bearing), rel=1e-4)


@pytest.mark.parametrize("text", ["6205", "SKF 6205-2RS/C3", "Outer=3,585; inner=5,415"])
def test_parse_bearing_matches_published_6205_orders(text):
    assert vars(parse_bearing(text)) == pytest.approx(vars(Bearing(3.585, 5.415, 4.714, 0.398)), abs=0.005)


@pytest.mark.parametrize(
    ("text", "named_value"),
    [
        ("22210", "ER16K"),
        ("6205 and 6308", "6205 and 6308"),
        ("outer=107.4 inner=162.2", "outer=107.4.*60"),
        ("outer=5.4 inner=3.6", "outer=5.4, inner=3.6"),
        ("balls=30 ball-diameter=8 pitch-diameter=39", r"ball-diameter=8.*4\.16"),
        ("balls=2 ball-diameter=8 pitch-diameter=39", "balls=2"),
        ("balls=9", "pitch-diameter"),
    ],
)
def test_parse_bearing_rejects_invalid_description(text, named_value):
    with pytest.raises(FedslimError, match=f"'{text}'.*{named_value}"):
        parse_bearing(text)


@pytest.mark.parametrize("rpm", [0, -5, 25, 130_000, float("nan")])
def test_validate_rpm_rejects_out_of_range_speed(rpm):
    with pytest.raises(FedslimError, match=f"`rpm`.*{rpm:g}.*30.*120,000"):
        validate_rpm(rpm)
