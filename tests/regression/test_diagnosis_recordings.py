"""Diagnoses that are pinned to one public recording."""

from diagnosis_helpers import train_on_sites, write_sites

import fedslim


def test_diagnose_kettle_is_unknown(shared_data, tmp_path):
    model, path = train_on_sites(write_sites(tmp_path / "data")).model, shared_data / "user-files/kettle.wav"
    assert {model.diagnose(path, **options).label for options in ({}, {"rpm": 1500})} == {"unknown"}


def test_diagnose_ignores_knocks_at_start_of_healthy_rotor(shared_data, tmp_path):
    # One of the rotor's healthy recordings has two segments, and knocks in the first.
    unseen = "cwru:ball,hit-sm:inner,adi-cbm:outer,rotor:unbalance"
    fold = {"scenario": "machines-unseen-fault", "unseen": unseen, "data_dir": shared_data}
    result = fedslim.run(**fold, engine="inprocess", out=tmp_path / "run", report=False, export=False).result
    healthy = result["classes"].index("healthy")
    counts = result["recordings"]["rotor"]["named"][healthy]
    assert sum(counts) == counts[healthy] >= 4
