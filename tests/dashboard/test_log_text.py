"""Pieces of a log, and the search through it."""

from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skyhop.control.api import log_pages


class Log:
    def __init__(self, data):
        self.data, self.size, self.bytes_read = data, len(data), 0

    def read(self, offset):
        self.bytes_read += len(data := self.data[offset : offset + 100_000])
        return data


def search(data, text):
    log, found, searched, resume = Log(data), [], -1, 0
    while searched < log.size:
        offsets, searched, resume = log_pages.search_block(log, resume, text)
        found += offsets
    return found


small_pieces = patch.multiple(log_pages, PIECE_BYTES=16, PIECE_LINES=3)
texts = st.text("ab\né€😀", max_size=80)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(texts)
def test_pieces_read_forwards_make_the_whole(text):
    log, read, start = Log(text.encode()), "", 0
    with small_pieces:
        while (piece := log_pages.piece_from(log, start)).text:
            assert piece.start == start and piece.text.count("\n") <= 3
            read, start = read + piece.text, piece.end
    assert read + piece.unfinished == text


@settings(derandomize=True, max_examples=200, deadline=None)
@given(texts)
def test_pieces_read_backwards_make_the_whole(text):
    log = Log(text.encode())
    with small_pieces:
        piece = log_pages.piece_before(log, log.size)
        read = piece.text + piece.unfinished
        while end := piece.start:
            piece = log_pages.piece_before(log, end)
            assert piece.start < piece.end == end and piece.text.count("\n") <= 3
            read = piece.text + read
    assert read == text


def test_a_piece_near_an_offset_starts_with_its_line():
    assert log_pages.piece_near(Log(b"one\ntwo\nthr"), 6) == log_pages.Piece(4, 8, "two\n", "thr", 11)


def test_offsets_past_the_end_give_the_end():
    log = Log(b"one\n")
    assert log_pages.piece_from(log, 99) == log_pages.piece_near(log, 99) == log_pages.Piece(4, 4, "", "", 4)
    assert log_pages.piece_before(log, 99).text == "one\n"
    assert log_pages.search_block(log, 99, b"one")[0] == []


@pytest.mark.parametrize("line", [b"a line\n", b"\n", b"no newline ", b"\rbar"])
def test_a_piece_reads_no_more_of_a_larger_log(line):
    log = Log(line * (5_000_000 // len(line)))
    for read in (log_pages.piece_from, log_pages.piece_before, log_pages.piece_near):
        assert 0 < len(read(log, 2_500_000).text) <= log_pages.PIECE_BYTES
    assert log.bytes_read <= 400_000


@pytest.mark.parametrize(
    ("data", "text", "offsets"),
    [
        (b"a\nLoss 1\nb\nloss loss", b"LOSS", [2, 11]),
        (b"a\n\x1b[1;31mloss\x1b[0m 0.5\n", b"loss 0.5", [2]),
        (b"\x1b[31mred\x1b]0;title\x07\n", b"31m", []),
        (b"\x1b]0;title\nnext\n", b"next", [10]),
        (b"10%\r50%\r\nnext\n", b"10%", []),
        (b"10%\r50%\r\nnext\n", b"50%", [0]),
        (b"abc\na.c\n", b"a.c", [4]),
    ],
)
def test_a_search_finds_what_is_shown(data, text, offsets):
    assert search(data, text) == offsets


@pytest.mark.parametrize("filler", [b"a line\n", b"no newline "])
@pytest.mark.parametrize("shift", range(-7, 2))
def test_a_match_across_two_blocks_is_found_once(filler, shift):
    data = (filler * 40_000)[: (256 << 10) + shift] + b"needle" + filler * 100
    (offset,) = search(data, b"needle")
    piece = log_pages.piece_from(Log(data), offset)
    assert "needle" in (piece.text + piece.unfinished).split("\n")[0]


escapes = st.sampled_from([b"", b"", b"\x1b[1;31m", b"\x1b[K", b"\x1b]0;a\x07", b"\x1b(B", b"\x1b[m" * 9])


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(b"aAm1]^-\\."), escapes), min_size=1, max_size=20), st.data())
def test_escapes_anywhere_hide_nothing(letters, data):
    start = data.draw(st.integers(0, len(letters) - 1))
    text = bytes(letter for letter, _ in letters[start:])
    assert search(b"".join(bytes([letter]) + escape for letter, escape in letters), text) == [0]
