import pytest

from jaxcam.io.markdown import format_table


def test_columns_are_aligned_and_numbers_keep_their_format():
    assert format_table(["Clip", "PSNR"], [["007", "1.50"], ["long name", "1e5"]]).splitlines() == [
        "| Clip      | PSNR   |",
        "|-----------|--------|",
        "| 007       | 1.50   |",
        "| long name | 1e5    |",
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a|b", r"a\|b"),
        (r"a\|b", r"a\\\|b"),
        ("a\r\nb\x1b[0m", r"a b \[0m"),
        ("<b>[x](y)&lt;", r"\<b>\[x](y)\&lt;"),
        ("*a* _b_ `c`", r"\*a\* \_b\_ \`c\`"),
        ("focus_blstm20_ma", "focus_blstm20_ma"),
    ],
)
def test_cell_text_is_not_markup(text, expected):
    assert format_table([""], [[text]]).splitlines()[2:] == [f"| {expected} |"]
