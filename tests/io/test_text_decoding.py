import pytest

from jaxcam.io.inputs import decode_text
from jaxcam.jobs.list_files import read_list_file

WESTERN_TEXTS = ["", "é", "café.mp4", "t (µs),gx (°/s)\n1,2", "€ “Zoë”", "1.5,2.5\n" * 2000 + "°"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
def test_western_text_round_trips(encoding):
    assert [decode_text(text.encode(encoding)) for text in WESTERN_TEXTS] == WESTERN_TEXTS


@pytest.mark.parametrize("text", ["Ã©", "ωµ°§¶", "日本語.mp4", "# coding: cp1252\né", "é\0\0\0\0"])
def test_valid_utf8_is_never_read_as_another_encoding(text):
    assert decode_text(text.encode()) == text


def test_big_endian_utf16_is_read_by_its_byte_order_mark():
    assert decode_text("\ufeffcafé".encode("utf-16-be")) == "café"


def test_comment_in_another_code_page_does_not_affect_ascii_lines():
    assert decode_text("# 注意、\ntime,x".encode("shift_jis")).endswith("\ntime,x")


def test_newlines_are_normalized():
    assert decode_text(b"a\r\nb\rc\n") == "a\nb\nc\n"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_list_file_keeps_accented_names(tmp_path, encoding):
    (tmp_path / "list.txt").write_text("café.mp4\n", encoding=encoding)
    assert read_list_file(tmp_path / "list.txt") == [(tmp_path / "café.mp4",)]
