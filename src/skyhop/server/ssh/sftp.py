"""A node's files for SFTP and scp, through sh and the tools that BusyBox and coreutils share.

Each request to the node costs a round trip and a few forks, so reads run ahead and writes are gathered.
Every method of the base class that touches a file is replaced: its own would act on the server's disk.
"""

from __future__ import annotations

import errno
import os
import posixpath
import re
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import asyncssh
from asyncssh import SFTPAttrs, SFTPName, SFTPVFSAttrs

from skyhop.node.session import ScriptInput
from skyhop.node.shell import quote
from skyhop.server.ssh.node_login import NodeLogin
from skyhop.spec.errors import SkyhopError

SFTP_VERSION = 3  # OpenSSH's. Later versions have requests that `NodeFiles` does not implement

_BLOCK_BYTES = 64 << 10
_BATCH_BYTES = 4 << 20
_MAX_BUFFERED_FILES = 4
_FIELDS = rb"([0-9a-fA-F]+) (\d+) (\d+) (\d+) (-?\d+) (-?\d+) (\d+) "
_ERRORS = {os.strerror(code).encode(): code for code in errno.errorcode} | {
    # Shells have words of their own.
    b"No such file": errno.ENOENT,
    b"no such file": errno.ENOENT,
    b"Directory nonexistent": errno.ENOENT,
    b"nonexistent directory": errno.ENOENT,
}
_LIST = b"""
for name in ./. ./.. ./* ./.[!.]* ./..?*; do
    set -- "$@" "$name"
    [ $# -lt 200 ] || { describe "$@"; set --; }
done 2>/dev/null
[ $# = 0 ] || describe "$@" 2>/dev/null || :
"""


@dataclass(eq=False)
class _File:
    path: bytes
    append: bool
    mode_at_close: int | None = None  # of a new file that its owner could not write
    start: int = 0  # of `data` in the file
    data: bytearray = field(default_factory=bytearray)
    dirty: bool = False
    at_end: bool = False  # `data` was read, and nothing follows it
    failure: Exception | None = None  # of a write that the client was told had worked

    def seek(self, offset: int, whence: int) -> int:
        """Reports a file with no holes. asyncssh seeks only to find them."""
        return offset if whence == os.SEEK_DATA else 2**63 - 1


class NodeFiles(asyncssh.SFTPServer):
    def __init__(self, chan: Any, login: NodeLogin, *, expand_tilde: bool = False) -> None:
        super().__init__(chan)
        self._login = login
        self._expand_tilde = expand_tilde
        self._open: list[_File] = []
        self._buffered: list[_File] = []

    async def open(self, path: bytes, pflags: int, attrs: SFTPAttrs) -> _File:
        file = _File(self._absolute(path), bool(pflags & asyncssh.FXF_APPEND))
        mode = (0o666 if attrs.permissions is None else attrs.permissions) & 0o777
        steps = [b"f=" + quote(file.path), _fail_if(b'[ -d "$f" ]', errno.EISDIR)]
        steps.append(_fail_if(b'[ -p "$f" ]', errno.ESPIPE))  # opening it would block the one shell
        if pflags & asyncssh.FXF_EXCL:
            steps.append(_fail_if(b'[ -e "$f" ] || [ -L "$f" ]', errno.EEXIST))
        if pflags & asyncssh.FXF_CREAT:
            steps.append(
                b'if [ ! -e "$f" ]; then m=$(umask); umask 077; true >>"$f" || exit; echo "$m"; '
                b'chmod "$(printf %%o $((0%o & ~0$m | 0600)))" "$f" 2>/dev/null; fi' % mode
            )
        else:
            steps.append(b'[ -e "$f" ] || describe -L "$f" || exit')
        if pflags & asyncssh.FXF_WRITE:
            steps.append(b'true >"$f"' if pflags & asyncssh.FXF_TRUNC else b'true >>"$f"')
        else:
            steps.append(b'true <"$f"')
        if (umask := (await self._run(b"\n".join(steps))).strip()) and mode & 0o600 != 0o600:
            file.mode_at_close = mode & ~int(umask, 8)
        self._open.append(file)
        return file

    def open56(self, path: bytes, desired_access: int, flags: int, attrs: SFTPAttrs) -> NoReturn:
        raise asyncssh.SFTPOpUnsupported(f"Only SFTP version {SFTP_VERSION} is supported")

    def lock(self, *_: Any, **__: Any) -> NoReturn:
        raise asyncssh.SFTPOpUnsupported("Files cannot be locked")

    unlock = lock

    async def close(self, file_obj: Any) -> None:
        try:
            await self._release(file_obj)
            if file_obj.failure:
                raise file_obj.failure
            if file_obj.mode_at_close is not None:
                await self._run(b"chmod %o %s" % (file_obj.mode_at_close, quote(file_obj.path)))
        finally:
            self._open.remove(file_obj)

    async def read(self, file_obj: Any, offset: int, size: int) -> bytes:
        file: _File = file_obj
        size, end = min(size, _BATCH_BYTES), file.start + len(file.data)
        if file.dirty or offset < file.start or (offset + size > end and not file.at_end):
            # Further ahead each time that the reader goes on from where it was.
            ahead = min(_BATCH_BYTES, 4 * len(file.data)) if file.start <= offset <= end else 0
            block, count = offset // _BLOCK_BYTES, max(size, ahead) // _BLOCK_BYTES + 2
            await self._new_buffer(file)
            data = await self._run(
                b"exec <%s; dd bs=%d skip=%d count=%d 2>/dev/null"
                % (quote(file.path), _BLOCK_BYTES, block, count)
            )
            file.start, file.data = block * _BLOCK_BYTES, bytearray(data)
            file.at_end = len(data) < count * _BLOCK_BYTES
        return bytes(file.data[offset - file.start : offset - file.start + size])

    async def write(self, file_obj: Any, offset: int, data: bytes) -> int:
        file: _File = file_obj
        if not file.dirty or offset != file.start + len(file.data):
            await self._new_buffer(file)
            file.start, file.dirty = offset, True
        file.data += data
        if len(file.data) >= _BATCH_BYTES:
            await self._release(file)
        if file.failure:
            raise file.failure
        return len(data)

    async def fsync(self, file_obj: Any) -> None:
        await self._release(file_obj)
        if file_obj.failure:
            raise file_obj.failure
        await self._run(b"dd if=/dev/null of=%s conv=notrunc,fsync" % quote(file_obj.path))

    async def stat(self, path: bytes) -> SFTPAttrs:
        return await self._describe(b"-L " + self._quoted(path))

    async def lstat(self, path: bytes) -> SFTPAttrs:
        return await self._describe(self._quoted(path))

    async def fstat(self, file_obj: Any) -> SFTPAttrs:
        return await self.stat(file_obj.path)

    async def setstat(self, path: bytes, attrs: SFTPAttrs) -> None:
        await self._change(self._quoted(path), attrs, b"")
        for file in self._open if attrs.permissions is not None else ():
            if file.path == self._absolute(path):
                file.mode_at_close = None

    async def lsetstat(self, path: bytes, attrs: SFTPAttrs) -> None:
        is_link = (await self.lstat(path)).type == asyncssh.FILEXFER_TYPE_SYMLINK
        if is_link and (attrs.permissions is not None or attrs.size is not None):
            raise asyncssh.SFTPOpUnsupported("A link has no mode or size of its own")
        await self._change(self._quoted(path), attrs, b"-h" if is_link else b"")

    async def fsetstat(self, file_obj: Any, attrs: SFTPAttrs) -> None:
        if (mode := attrs.permissions) is not None and mode & 0o600 != 0o600:
            # Clients set the mode before they write, and each write opens the file anew.
            attrs.permissions = mode | 0o600
            await self.setstat(file_obj.path, attrs)
            file_obj.mode_at_close = mode & 0o7777
        else:
            await self.setstat(file_obj.path, attrs)

    async def scandir(self, path: bytes) -> AsyncIterator[SFTPName]:
        await self._flush()
        word = self._quoted(path)
        listing = await self._run(
            b"describe %s/. >/dev/null || exit\n%s\ncd -P %s || exit%s"
            % (word, _fail_if(b"[ ! -r %s ]" % word, errno.EACCES), word, _LIST)
        )
        # No name holds a slash, so one that holds a line break cannot pass for two.
        for found in re.finditer(_FIELDS + rb"\./([^/]+)/\n", listing):
            yield SFTPName(found[8], attrs=_attrs(found))

    async def remove(self, path: bytes) -> None:
        await self._flush()
        await self._run(b'f=%s; describe "$f" >/dev/null && rm -f "$f"' % self._quoted(path))

    async def mkdir(self, path: bytes, attrs: SFTPAttrs) -> None:
        mode = (0o777 if attrs.permissions is None else attrs.permissions) & 0o777
        await self._run(
            b'umask "$(printf %%o $((0$(umask) | 0%o)))"; mkdir %s' % (0o777 & ~mode, self._quoted(path))
        )

    async def rmdir(self, path: bytes) -> None:
        await self._run(b"rmdir " + self._quoted(path))

    async def realpath(self, path: bytes) -> bytes:
        if path in (b"", b"."):
            return self._login.home.encode()
        found = await self._run(
            b'f=%s; readlink -f "$f" || { describe "${f%%/*}/." >/dev/null && printf "%%s\\n" "$f"; }'
            % self._quoted(path)
        )
        return found[:-1]

    async def readlink(self, path: bytes) -> bytes:
        found = await self._run(
            b'f=%s; describe "$f" >/dev/null || exit\n%s\nreadlink "$f"'
            % (self._quoted(path), _fail_if(b'[ ! -L "$f" ]', errno.EINVAL))
        )
        return found[:-1]

    async def rename(self, oldpath: bytes, newpath: bytes) -> None:
        await self._move(oldpath, newpath, _fail_if(b'[ -e "$new" ] || [ -L "$new" ]', errno.EEXIST))

    async def posix_rename(self, oldpath: bytes, newpath: bytes) -> None:
        # mv would move it into a folder of that name.
        clear = (
            b'if [ "$old" = "$new" ]; then exit; elif [ ! -d "$new" ]; then :; '
            b'elif [ -L "$new" ]; then rm "$new"; elif [ -d "$old" ]; then rmdir "$new"; '
            b"else %s; fi || exit" % _fail_if(b":", errno.EISDIR)
        )
        await self._move(oldpath, newpath, clear)

    async def symlink(self, oldpath: bytes, newpath: bytes) -> None:
        await self._link(b"-s -- " + quote(_checked(oldpath)), newpath)

    async def link(self, oldpath: bytes, newpath: bytes) -> None:
        await self._link(self._quoted(oldpath), newpath)

    async def statvfs(self, path: bytes) -> SFTPVFSAttrs:
        output = await self._run(b"stat -f -c '%s %S %b %f %a %c %d %l' " + self._quoted(path))
        size, unit, blocks, free, available, files, free_files, longest = map(int, output.split())
        return SFTPVFSAttrs(size, unit, blocks, free, available, files, free_files, free_files, 0, 0, longest)

    async def fstatvfs(self, file_obj: Any) -> SFTPVFSAttrs:
        return await self.statvfs(file_obj.path)

    def format_user(self, uid: int | None) -> str:
        """Shows the user by number, because the server's names are not the node's."""
        return "" if uid is None else str(uid)

    def format_group(self, gid: int | None) -> str:
        return self.format_user(gid)

    def exit(self) -> None:
        self.channel.exit(0)  # without it, scp reports a failure

    def _absolute(self, path: bytes) -> bytes:
        if self._expand_tilde and (path == b"~" or path.startswith(b"~/")):
            path = b"." + path[1:]
        return posixpath.join(self._login.home.encode(), _checked(path))

    def _quoted(self, path: bytes) -> bytes:
        """The path as a shell word. It is absolute, so that no tool takes it for an option."""
        return quote(self._absolute(path))

    async def _describe(self, arguments: bytes) -> SFTPAttrs:
        await self._flush()
        if found := re.match(_FIELDS, await self._run(b"describe " + arguments)):
            return _attrs(found)
        raise asyncssh.SFTPFailure("The node's `stat` is not one that skyhop knows")

    async def _change(self, word: bytes, attrs: SFTPAttrs, flag: bytes) -> None:
        await self._flush()
        steps = [b'f=%s; [ -e "$f" ] || describe "$f"' % word]
        if attrs.size is not None:
            steps.append(b'dd if=/dev/null of="$f" bs=1 seek=%d' % attrs.size)
            for file in list(self._buffered):
                await self._release(file)
        if attrs.uid is not None and attrs.gid is not None:
            steps.append(b'chown %s %d:%d "$f"' % (flag, attrs.uid, attrs.gid))
        if attrs.permissions is not None:
            steps.append(b'chmod %o "$f"' % (attrs.permissions & 0o7777))
        # The modification time last, because an older BusyBox sets both each time.
        for which, moment in ((b"-a", attrs.atime), (b"-m", attrs.mtime)):
            if moment is not None:
                stamp = time.strftime("%Y%m%d%H%M.%S", time.gmtime(moment)).encode()
                steps.append(b'TZ=UTC0 touch -c %s %s -t %s "$f"' % (flag, which, stamp))
        await self._run(b" && ".join(steps))

    async def _move(self, old: bytes, new: bytes, check: bytes) -> None:
        await self._flush()
        old, new = self._absolute(old), self._absolute(new)
        await self._run(
            b'old=%s new=%s; describe "$old" >/dev/null || exit\n%s\nmv -f "$old" "$new"'
            % (quote(old), quote(new), check)
        )
        for file in self._open:
            if file.path == old or file.path.startswith(old + b"/"):
                file.path = new + file.path[len(old) :]

    async def _link(self, source: bytes, new: bytes) -> None:
        taken = _fail_if(b'[ -e "$new" ]', errno.EEXIST)
        await self._run(b'new=%s\n%s\nln %s "$new"' % (self._quoted(new), taken, source))

    async def _new_buffer(self, file: _File) -> None:
        """Gives the file an empty buffer, of which there are only a few."""
        await self._release(file)
        await self._flush()
        if len(self._buffered) >= _MAX_BUFFERED_FILES:
            await self._release(self._buffered[0])
        self._buffered.append(file)

    async def _flush(self) -> None:
        for file in [file for file in self._buffered if file.dirty]:
            await self._release(file)

    async def _release(self, file: _File) -> None:
        """Empties the file's buffer, writing out what the node lacks."""
        data = bytes(file.data) if file.dirty else b""
        file.data, file.dirty, file.at_end = bytearray(), False, False
        if file in self._buffered:
            self._buffered.remove(file)
        if not data:
            return
        if file.append:
            text = b"cat >>" + quote(file.path)
        else:
            # dd only moves the offset that it shares with cat.
            seek = b"dd bs=1 seek=%d conv=notrunc </dev/null 2>/dev/null && " % file.start
            text = b"{ %scat; } 1<>%s" % (seek if file.start else b"", quote(file.path))
        try:
            await self._run(text, ScriptInput.of(data))
        except (OSError, asyncssh.SFTPError) as error:
            # Kept for this file's next write or its close: clients ignore the failure of other requests.
            file.failure = error

    async def _run(self, text: bytes, payload: ScriptInput | None = None) -> bytes:
        try:
            reply = await self._login.run_script(text, payload)
        except SkyhopError as error:
            raise asyncssh.SFTPFailure(str(error)) from None
        if not reply.code:
            return reply.output
        output = reply.output[-300:].strip()
        if code := _ERRORS.get(output.rpartition(b": ")[2]):
            raise OSError(code, os.strerror(code))
        raise asyncssh.SFTPFailure(output.decode(errors="replace") or "The node gave no reason")


def _checked(path: bytes) -> bytes:
    if b"\0" in path:
        raise OSError(errno.EINVAL, "A file's name cannot hold NUL")
    return path


def _fail_if(condition: bytes, code: int) -> bytes:
    return b"if %s; then echo %s; exit 1; fi" % (condition, quote(os.strerror(code)))


def _attrs(found: re.Match[bytes]) -> SFTPAttrs:
    mode = int(found[1], 16)
    size, uid, gid, atime, mtime, links = map(int, found.groups()[1:7])
    kinds = {
        0o100000: asyncssh.FILEXFER_TYPE_REGULAR,
        0o040000: asyncssh.FILEXFER_TYPE_DIRECTORY,
        0o120000: asyncssh.FILEXFER_TYPE_SYMLINK,
    }
    return SFTPAttrs(
        type=kinds.get(mode & 0o170000, asyncssh.FILEXFER_TYPE_SPECIAL),
        size=size,
        uid=uid,
        gid=gid,
        permissions=mode,
        atime=min(max(atime, 0), 2**32 - 1),
        mtime=min(max(mtime, 0), 2**32 - 1),
        nlink=links,
    )
