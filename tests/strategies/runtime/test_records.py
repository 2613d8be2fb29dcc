"""Pydantic models as ConfigRecord entries."""

from typing import Any

import pytest
from flwr.app import ConfigRecord
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from strategies.runtime.records import decode_model, encode_models
from tasks.models.spec import ModelSpec

SPEC = ModelSpec(model="cnn", window=512, classes=3, widths=((4, 8), (2,)), head="hidden")
TEXT = st.text("a0/#% é\n", max_size=3)
SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(-1e9, 1e9) | TEXT
JSON_VALUES = st.recursive(
    SCALARS, lambda items: st.lists(items) | st.dictionaries(TEXT, items), max_leaves=10
)


class Box(BaseModel):
    value: Any


def test_encode_models_writes_typed_entries_without_defaults():
    assert encode_models({"server-round": 2, "spec": SPEC}) == {
        "server-round": 2,
        "spec": "ModelSpec",
        "spec/model": "cnn",
        "spec/window": 512,
        "spec/classes": 3,
        "spec/widths/#0": [4, 8],
        "spec/widths/#1": [2],
        "spec/head": "hidden",
    }


@given(JSON_VALUES)
def test_decode_model_restores_values_types_and_order_after_serialisation(value):
    record = ConfigRecord(encode_models({"box": Box(value=value), "box-2": Box(value=1)}))
    assert repr(decode_model(ConfigRecord.inflate(record.deflate()), "box", Box).value) == repr(value)


def test_encode_models_replaces_entries_of_earlier_model():
    config = encode_models({"spec": SPEC.replace(gated=True)})
    assert decode_model(encode_models(config | {"spec": SPEC}), "spec", ModelSpec) == SPEC


@pytest.mark.parametrize("entries", [{"spec/window": "wide"}, {"spec/window/#0": 1}, {"spec/#0": 1}])
def test_decode_model_rejects_invalid_entries(entries):
    with pytest.raises(ValueError):
        decode_model(encode_models({"spec": SPEC}) | entries, "spec", ModelSpec)
