"""Which duplicates invalidate the scores."""

import pytest

from tasks.data.duplicates.leaks import RecordingUse, describe_leak


@pytest.mark.parametrize(
    ("first", "second", "has_test", "expected_text"),
    [
        (("a", "ok", False), ("test", "ok", True), True, "site 'a'"),
        (("test", "ok", True), ("server", "ok", False), True, "site 'server'"),
        (("a", "ok", False), ("b", "ok", False), True, "'a' and 'b'"),
        (("a", "ok", False), ("server", "", False), True, "calibration set"),
        (("a", "ok", False), ("a", "ok", False), False, "'a'"),
        (("a", "ok", True), ("a", "worn", True), True, "'ok' and 'worn'"),
    ],
)
def test_describe_leak_names_sites_and_labels(first, second, has_test, expected_text):
    assert expected_text in describe_leak(RecordingUse(*first), RecordingUse(*second), has_test)


@pytest.mark.parametrize(
    ("first", "second", "has_test"),
    [
        (("a", "ok", False), ("a", "Normal", False), True),
        (("a", "ok", True), ("b", "ok", True), True),
        (("server", "ok", False), ("server", "", False), False),
    ],
)
def test_describe_leak_accepts_harmless_duplicates(first, second, has_test):
    assert not describe_leak(RecordingUse(*first), RecordingUse(*second), has_test)
