"""What back ends and nodes say, damaged: it is read, or becomes an error of the project's own."""

import asyncio
import json
from types import SimpleNamespace

import aiohttp
import pytest

from skyhop.control.buckets.objects import AzureBlobStore, ObjectStore
from skyhop.node import buckets
from skyhop.providers.base import Owned
from skyhop.providers.kubernetes.client import streams
from skyhop.providers.kubernetes.client.errors import ApiStatus
from skyhop.providers.remote.hardware import parse_probe
from skyhop.providers.remote.nodes import read_line
from skyhop.providers.slurm import cluster_info, poll, states
from skyhop.providers.slurm.folder import AllocationFolder
from skyhop.providers.vm.api import Mark
from skyhop.spec.errors import SkyhopError, Unreachable
from skyhop.spec.types import Bucket
from tests.fuzz.junk import ROUNDS, mangled, spoiled, tally
from tests.providers.test_error_text import NODE_IS_DOWN

SLURM = b"""
--skyhop--
ClusterName = c
SLURM_VERSION = 23.11.4
--skyhop--
PartitionName=p Default=YES State=UP MaxTime=1-00:00:00
--skyhop--
n1 p* mixed 8 16000+ gpu:a100:4(S:0-1),mps:400 gpu:a100:1(IDX:0) a,b
--skyhop--
pyxis
--skyhop--
HOME=/h
"""
NEWS = b"""\
before 0 claimed abc 100
before 0 0.begun 7 n1
job 7|RUNNING|None|/f
after 0 claimed abc 100
after 0 job 7
after 0 0.begun 7 n1
after 0 0.0.up n1 10.0.0.1
after 0 0.failed 0 143
after 0 0.over FAILED x
now 200
"""
HOST = b"""\
system Linux
home /h
cpus 8
memory_kb 1000
name a.b
address 10.0.0.1
nvidia 0, NVIDIA L4
"""
ROCM = HOST.replace(b"nvidia 0, NVIDIA L4", b'rocm device,Card series\nrocm card0,"Instinct MI300X"')
LISTING = (
    b"<ListBucketResult><EncodingType>url</EncodingType><Contents><Key>a%2B</Key><Size>3</Size>"
    b"<LastModified>2026-01-01T00:00:00Z</LastModified></Contents></ListBucketResult>"
)
BLOBS = (
    b"<R><Blobs><Blob><Name>a</Name><Content-Length>3</Content-Length>"
    b"<Last-Modified>Thu, 01 Jan 2026 00:00:00 GMT</Last-Modified></Blob></Blobs></R>"
)
STATUS = {
    "status": "Failure",
    "message": "m",
    "details": {"causes": [{"reason": "ExitCode", "message": "3"}]},
}


def _text(data):
    return data.decode(errors="replace")


def _allocation(data):
    look = poll.parse(data, ["/f"], with_squeue=True)
    sight = states.ObservedAllocation(look.status["/f"], look.queue["/f"], look.now)
    return states.nodes(states.Allocation(AllocationFolder("/", Owned("c", 1)), 2, True, 10), sight)


def _listing(kind):
    def read(data):
        async def request(*_, **__):
            return SimpleNamespace(body=data)

        store = kind(None, Bucket("s3", "u"))
        store.request = request
        return asyncio.run(store.list_page(""))

    return read


OUTPUTS = {
    "sinfo": (SLURM, lambda data: cluster_info.parse(_text(data), {})),
    "squeue": (NEWS, _allocation),
    "host": (HOST, lambda data: parse_probe(_text(data), "h")),
    "rocm-smi": (ROCM, lambda data: parse_probe(_text(data), "h")),
    "host's node": (b"i.c.1.0 u running 1000 512 0,1 text", lambda data: read_line(_text(data))),
    "mounts": (b"root=/r\nhome=/h\nfuse\nslot.1=/d\nidentity.s3\n", buckets.BucketSupport.read),
    "machine's name": (b"skyhop-abc123-0123abcd-1-0", lambda data: Mark.parse(_text(data))),
    "refusal": (json.dumps(STATUS).encode(), lambda data: ApiStatus.read(403, data).to_error("c")),
    "s3": (LISTING, _listing(ObjectStore)),
    "azure": (BLOBS, _listing(AzureBlobStore)),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_an_answer(dice, name):
    sample, read = OUTPUTS[name]
    assert read(sample)
    assert tally(ROUNDS // 2, lambda: mangled(dice, sample), read, SkyhopError)


class _Frames:
    """A websocket that has these binary messages, and then closes."""

    close_code = aiohttp.WSCloseCode.OK

    def __init__(self, frames):
        self._frames = iter(frames)

    async def receive(self):
        data = next(self._frames, None)
        kind = aiohttp.WSMsgType.CLOSE if data is None else aiohttp.WSMsgType.BINARY
        return SimpleNamespace(type=kind, data=data)


def test_the_frames_of_a_kubernetes_exec(dice):
    def make():
        status = json.dumps(spoiled(dice, STATUS), skipkeys=True, default=str).encode()
        frames = [b"\x01out", b"\x02err", b"\x03" + dice.choice((status, json.dumps(STATUS).encode()))]
        return [mangled(dice, frame) if dice.random() < 0.3 else frame for frame in frames]

    async def read(frames):
        process, tunnel = (
            streams.ExecStream(_Frames(frames), "p", None),
            streams.PortForward(_Frames(frames), "p", None, 80),
        )
        await asyncio.gather(process._reader, tunnel._reader)
        assert isinstance(await process.wait(), int)
        assert await process.read() == b"".join(frame[1:] for frame in frames if frame[:1] == b"\x01")

    with asyncio.Runner() as runner:
        assert tally(ROUNDS // 2, make, lambda frames: runner.run(read(frames)), Unreachable)


@pytest.mark.parametrize("digits", ["²", "9" * 5000], ids=["superscript", "long"])
@pytest.mark.parametrize(
    ("name", "number"), [("squeue", b"200"), ("squeue", b"100"), ("sinfo", b"16000"), ("s3", b"3")]
)
def test_digits_that_are_no_number_are_passed_over(name, number, digits):
    sample, read = OUTPUTS[name]
    assert read(sample.replace(number, digits.encode()))


def test_an_answer_of_slurms_that_is_cut_short_is_tried_again():
    with pytest.raises(Unreachable, match="cut short"):
        cluster_info.parse(SLURM[:100].decode(), {})


@pytest.mark.parametrize(
    "status", [b'{"details": {"causes": [{"reason": "ExitCode"}]}}', b'{"message": "\xff"}']
)
def test_an_exec_whose_status_makes_no_sense_has_no_exit_code(status):
    async def wait():
        await streams.ExecStream(_Frames([b"\x03" + status]), "p", None).wait()

    with pytest.raises(Unreachable, match="Cannot run a command in pod p"):
        asyncio.run(wait())


def test_an_exec_on_a_node_that_is_down_gives_the_cause_and_not_the_script():
    status = json.dumps({"status": "Failure", "reason": "InternalError", "message": NODE_IS_DOWN}).encode()

    async def wait():
        await streams.ExecStream(_Frames([b"\x03" + status]), "p", None).wait()

    with pytest.raises(Unreachable) as raised:
        asyncio.run(wait())
    assert str(raised.value) == "Cannot run a command in pod p: its node does not answer (no route to host)."
