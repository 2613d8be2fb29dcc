"""Comma-separated settings whose values are users' names."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tasks.errors import FedslimError
from tasks.name_lists import join_names, resolve_names, split_names

NAMES = st.text("ab ,\"'é7", min_size=1).map(str.strip).filter(bool)


@given(st.lists(NAMES))
def test_split_names_inverts_join_names(names):
    assert split_names(join_names(names)) == tuple(names)


@given(st.text())
def test_split_names_accepts_any_text(text):
    assert all(name and name == name.strip() for name in split_names(text))


@pytest.mark.parametrize(
    ("text", "expected_names"),
    [
        ("Acme, Inc.", ("Acme, Inc.",)),
        ("north,acme,inc., east", ("north", "Acme, Inc.", "east")),
        ('"Acme, Inc.", north', ("Acme, Inc.", "north")),
        ("Acme", ("Acme",)),
        ("0,5 Nm,north", ("0,5 Nm", "north")),
        ("north,south", ("north", "south")),
        ('"north, south"', ("north, south",)),
        (None, ()),
    ],
)
def test_resolve_names_recognises_unquoted_commas(text, expected_names):
    known_names = ["north", "south", "north, south", "Acme", "Acme, Inc.", "0,5 Nm"]
    assert resolve_names(text, known_names) == expected_names


def test_resolve_names_refuses_ambiguous_text():
    with pytest.raises(FedslimError, match='"north, south"'):
        resolve_names("north, south", ["north", "south", "north, south"])
