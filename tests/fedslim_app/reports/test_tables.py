import html
import re

from markdown_it import MarkdownIt
from report_helpers import MARKUP_NAMES

from fedslim_app.reports.tables import BestScore, Table, format_percent

MARKUP_TABLE = Table(
    "names", ["Class", "<b>_"], [[name, format_percent(0.5)] for name in [*MARKUP_NAMES, "two\nlines"]]
)


def test_to_csv_holds_unrounded_values():
    table = Table("scores", ["Name", "Score"], [["a", format_percent(0.12345)], ["b", format_percent(None)]])
    assert table.to_csv() == b"Name,Score\na,0.12345\nb,\n"


def test_to_markdown_escapes_user_text():
    cells = re.findall(r"<td>(.*?)</td>", MarkdownIt().enable("table").render(MARKUP_TABLE.to_markdown()))
    assert not any("<" in cell for cell in cells)
    assert [html.unescape(cell) for cell in cells] == [*MARKUP_NAMES, "two lines"]


def test_to_latex_escapes_user_text():
    header, _, *rows = MARKUP_TABLE.to_latex().splitlines()[4:-2]
    assert header == r"Class & \textless{}b\textgreater{}\_ \\"
    assert [row.removesuffix(r" & 50.0\% \\") for row in rows] == [
        *(r"\textless{}script\textgreater{}", "=1+1", r"\$x\$", r"a\textbar{}b", r"\_\%\&"),
        *("{[}a{]}(b) {*}c{*} `d`", "../轴承", r"\$\textbackslash{}nothing\{\$", "two lines"),
    ]


def test_to_latex_aligns_hides_and_emboldens_columns():
    rows = [["a", "lead", BestScore("9.0 ± 1.0%"), 3], ["b", "control", "8.0%", 1000]]
    table = Table("scores", ["Method", "Role", "Score", "Seeds"], rows, "A\ncaption", 2, True, ["Role"])
    lines = table.to_latex().splitlines()
    assert lines[0] == "% A caption"
    assert lines[3:] == [
        *(r"\begin{tabular}{lrr}", r"\hline", r"Method & Score & Seeds \\", r"\hline"),
        *(r"a & \textbf{9.0 $\pm$ 1.0\%} & 3 \\", r"b & 8.0\% & 1000 \\", r"\hline", r"\end{tabular}}"),
    ]
