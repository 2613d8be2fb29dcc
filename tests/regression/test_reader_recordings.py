"""The readers on public recordings and on users' files."""

import csv

import pytest

from tasks.errors import FedslimError
from tasks.readers import read_signal
from tasks.signal.dead_sensors import find_live_span


@pytest.mark.parametrize(
    ("name", "channels", "length", "rate"),
    [
        ("user-files/clock-stamped.csv", ("X", "Y", "Z"), 23111, None),
        ("user-files/time-column.csv", ("ax", "ay", "az"), 5000, 100),
        ("user-files/short-no-header.csv", ("X", "Y", "Z"), 780, None),
        ("user-files/struct.mat", ("bearing.gs",), 146484, 48828),
        ("user-files/with-opaque-objects.mat", ("data_1", "data_2"), 80000, 2000),
        ("user-files/kettle.wav", ("ch1",), 137152, 48000),
        ("user-files/three-channels.lvm", ("F", "m_1", "m_2"), 16384, 1024),
        ("user-files/microphone.uff", ("Mic 01",), 79292, 65536),
        ("adi-cbm/0600_HOR_GS_BaLo_WA_00lb.Wfm.csv", ("X", "Y", "Z"), 40000, 20000),
        ("cwru/174.mat", ("X173_DE_time", "X173_FE_time"), 63788, None),
        ("ims/2004.02.12.10.32.39", ("ch1", "ch2", "ch3", "ch4"), 20480, None),
        ("femto/Bearing1_1/acc_02401.csv", ("ch1", "ch2"), 2560, 25600),
        ("hit-sm/IR2_600.mat", ("z10_1",), 262144, None),
    ],
)
def test_read_signal_matches_public_recordings(shared_data, name, channels, length, rate):
    signal = read_signal(shared_data / name)
    assert (signal.channels, signal.length, signal.sample_rate) == (channels, length, rate)


def test_read_signal_handles_irregular_user_files(shared_data):
    directory = shared_data / "user-files"
    labview = read_signal(directory / "labview.tdms")
    assert (len(labview.channels), labview.length, labview.sample_rate) == (7, 2000, 50000)
    blank = read_signal(directory / "blank-cell.csv")
    assert (blank.find_segments()[0][0], blank.find_segments([1])[0][0]) == (1, 0)
    assert any("X is blank or not finite on line 2" in note for note in blank.notes)
    for name, cause in (
        ("waveform-in-one-cell.csv", "one cell"),
        ("spectrum-not-waveform.uff", "holds a spectrum"),
    ):
        with pytest.raises(FedslimError, match=cause):
            read_signal(directory / name)


def test_read_signal_matches_expected_rates_and_shapes(shared_data):
    may_be_refused, may_ask_for_rate = {"sensors-take-turns.csv"}, ("no rate and a request",)
    with (shared_data / "misread" / "expected.csv").open() as file:
        for row in csv.DictReader(file):
            if row["file"] in may_be_refused:
                with pytest.raises(FedslimError, match="2 sensors"):
                    read_signal(shared_data / "misread" / row["file"])
                continue
            signal = read_signal(shared_data / "misread" / row["file"])
            rates = [float(row["sample_rate"]) if row["sample_rate"] else None]
            rates += [None for phrase in may_ask_for_rate if phrase in row["right_behaviour"]]
            assert signal.sample_rate in rates, row
            assert row["channels"] in ("", str(len(signal.channels))), row
            assert row["samples"] in ("", str(signal.length)), row


def test_read_signal_matches_expected_roles(shared_data):
    directory = shared_data / "channel-roles"
    for row in csv.DictReader((directory / "expected.csv").read_text().splitlines()):
        signal = read_signal(directory / row["file"])
        assert (len(signal.channels), signal.length) == (int(row["channels"]), int(row["samples"])), row
        assert signal.sample_rate == (float(row["sample_rate"]) if row["sample_rate"] else None), row
        assert len(find_live_span(signal)[1]) == len(signal.channels), row


def test_read_signal_decodes_gbk_header(shared_data):
    assert read_signal(shared_data / "misread" / "chinese-header-gbk.csv").channels == ("水平", "垂直")


@pytest.mark.parametrize("name", ["itsc/C_A4_B0_C0_R0_001.flac", "liman-current/healthy_load100_3.flac"])
def test_find_live_span_keeps_three_phase_currents(shared_data, name):
    span, live, notes = find_live_span(signal := read_signal(shared_data / name))
    assert (len(span), live, notes) == (signal.length, [0, 1, 2], [])
