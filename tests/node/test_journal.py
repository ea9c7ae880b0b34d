"""Reading a node's journal and its last report, however they are cut up or soiled."""

import asyncio
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from skyhop.node.journal import JobOnNode, Journal
from skyhop.node.report import LogChunk, format_chunk, read_report

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)

EVENTS = [
    "setup 7",
    "run 8",
    "ready ",
    "oom ",
    "exit run 0",
    "exit setup 137",
    "cancelled ",
    "lost ",
    "size run 9",
]
records = st.lists(
    st.builds(
        "skyhop1 00000000{} {} {}\n".format, st.integers(1, 3), st.integers(1, 99), st.sampled_from(EVENTS)
    )
).map(lambda lines: [line.encode() for line in lines])
cuts = st.lists(st.floats(0, 1), max_size=8)
pieces = st.lists(
    st.builds(
        LogChunk,
        st.sampled_from(["000000001", "hook1.down.00"]),
        st.sampled_from(["setup", "run"]),
        st.integers(0, 2**40),
        st.integers(0, 2**22),
        st.binary(min_size=1, max_size=200),
    ),
    max_size=5,
)


def cut(data, fractions):
    return [data[a:b] for a, b in pairwise([0, *sorted(int(f * len(data)) for f in fractions), len(data)])]


def fed(*chunks):
    journal = Journal()
    for chunk in chunks:
        journal.feed(chunk)
    return journal


def reported(*chunks):
    async def stream():
        for chunk in chunks:
            yield chunk

    async def read():
        journal = Journal()
        return [piece async for piece in read_report(stream(), journal)], journal

    return asyncio.run(read())


def test_a_jobs_story():
    journal = fed(
        b"skyhop1 node 1 boot \nskyhop1 000000001 2 setup 70\nskyhop1 000000001 3 run 80\n"
        b"skyhop1 000000001 4 exit run 3\nskyhop1 000000001 5 lost \nskyhop1 node 6 retiring autostop\n"
    )
    assert journal.parts == {"000000001": JobOnNode({"setup": 70, "run": 80}, False, 2, "exit", 4, "run", 3)}
    assert journal.retiring == "autostop"
    journal.feed(b"skyhop1 node 7 retired \nskyhop1 node 8 boot \n")
    assert (journal.retiring, journal.retired) == (None, False)


@seeded
@given(records, cuts, st.binary(max_size=600))
def test_chunking_and_noise_change_nothing(lines, fractions, noise):
    soiled = b"".join(line + noise + b"\n" for line in lines)
    journal = fed(*cut(soiled, fractions))
    assert (journal.parts, journal.offset) == (fed(*lines).parts, len(soiled))


@seeded
@given(records, records)
def test_an_ending_is_final(earlier, later):
    after = fed(*earlier, *later).parts
    for key, part in fed(*earlier).parts.items():
        if part.ending:
            assert (after[key].ending, after[key].code) == (part.ending, part.code)


@seeded
@given(pieces, records, cuts)
def test_a_report_reads_back(written, lines, fractions):
    found, journal = reported(*cut(b"".join([*map(format_chunk, written), *lines]), fractions))
    assert (found, journal.parts) == (written, fed(*lines).parts)


@seeded
@given(pieces, records, st.floats(0, 1), st.floats(0, 1))
def test_a_report_that_lost_either_end_invents_nothing(written, lines, a, b):
    found, journal = reported(cut(b"".join([*map(format_chunk, written), *lines]), [a, b])[1])
    assert all(piece in written for piece in found)
    for key, part in journal.parts.items():
        if part.ending == "exit":
            assert (
                b"skyhop1 %s %d exit %s %d\n" % (key.encode(), part.ended_at, part.stage.encode(), part.code)
                in lines
            )
