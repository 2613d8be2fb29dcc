"""Sampling rates and shaft speeds, as users type them."""

import re

import pytest

from tasks.errors import FedslimError
from tasks.manifests.quantities import parse_rpm, parse_sample_rate


@pytest.mark.parametrize(
    "text", ["25600", "25'600 Hz", "25600,0", "25,600.0", "25.600,0", "25.6k", "25,600 kHz", "25.6 kS/s"]
)
def test_parse_sample_rate_reads_separators_and_units(text):
    assert parse_sample_rate(text) == 25_600


@pytest.mark.parametrize("text", ["25,600", "25.600 Hz", "0", "-5", "inf", "nan", "kHz", "fast", "1,2,3"])
def test_parse_sample_rate_names_invalid_text(text):
    with pytest.raises(FedslimError, match=re.escape(f"'{text}'")):
        parse_sample_rate(text)


@pytest.mark.parametrize(
    ("text", "expected_rpm"),
    [("1,797", 1797), ("1.797,5", 1797.5), ("1 797 r/min", 1797), ("1797,5", 1797.5), ("45.125", 45.125)],
)
def test_parse_rpm_reads_separators_and_units(text, expected_rpm):
    assert parse_rpm(text) == expected_rpm


@pytest.mark.parametrize("text", ["25 Hz", "fast", "rpm", "12", "-1500"])
def test_parse_rpm_names_invalid_text(text):
    with pytest.raises(FedslimError, match=text):
        parse_rpm(text)
