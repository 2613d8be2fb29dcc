import pytest

from tasks.errors import FedslimError
from tasks.readers import decode_text, read_text_file

NUMBERS = "".join(f"{row / 1000},{row * 7919 % 1000 / 500 - 1:.3f}\n" for row in range(300))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("label", ["ok", "défaut extérieur", "Außenring", "±2 µm", "groß", "año"])
def test_read_text_file_decodes_short_manifest(tmp_path, encoding, label):
    text = f"path,label,site\r\na.wav,{label},Zürich\r\n"
    (tmp_path / "x.csv").write_bytes(text.encode(encoding))
    assert read_text_file(tmp_path / "x.csv") == text


@pytest.mark.parametrize("row_count", [4, 200])
@pytest.mark.parametrize("labels", [("正常", "内圈故障"), ("正常", "内圈", "外圈"), ("健康", "不平衡")])
def test_decode_text_decodes_gbk_labels(labels, row_count):
    rows = (f"r{row}.wav,{labels[row % len(labels)]},north\n" for row in range(row_count))
    text = "path,label,site\n" + "".join(rows)
    assert decode_text(text.encode("gbk")) == text


@pytest.mark.parametrize("time_heading", ["time", "Time (µs)", "time_µs"])
@pytest.mark.parametrize("heading", ["a (m/s²)", "x [m/s²]", "x (µm)", "T [°C]"])
def test_decode_text_keeps_windows_1252_unit_symbols(time_heading, heading):
    text = f"{time_heading},{heading}\n{NUMBERS}"
    assert decode_text(text.encode("cp1252")) == text


def test_decode_text_accepts_truncated_utf_8():
    assert decode_text("label\n正常\n外圈".encode()[:-1]) == "label\n正常\n外\ufffd"


def test_read_text_file_names_missing_file(tmp_path):
    with pytest.raises(FedslimError, match=r"absent\.csv"):
        read_text_file(tmp_path / "absent.csv")
