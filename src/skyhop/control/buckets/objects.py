"""What the server does with a bucket. Google's XML API is S3's but for the login; Azure's is its own."""

from __future__ import annotations

import asyncio
import base64
import hashlib
from collections.abc import AsyncIterator, Awaitable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import NamedTuple, TypeVar
from urllib.parse import unquote, unquote_plus
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from skyhop.control.buckets.transport import NotInStore, StoreResponse, StoreTransport, new_session
from skyhop.node.shell import parse_uint
from skyhop.spec.buckets import Bucket
from skyhop.spec.errors import InvalidRequest, ProviderError, Unreachable

T = TypeVar("T")

_MARK = "skyhop_made"
_AT_ONCE = 16


class StoredObject(NamedTuple):
    key: str
    size: int
    etag: str
    mtime: int


@asynccontextmanager
async def open_bucket(bucket: Bucket, *, retries: int = 4) -> AsyncIterator[ObjectStore]:
    async with new_session() as session:
        yield (AzureBlobStore if bucket.dialect == "azure" else ObjectStore)(
            StoreTransport(session, bucket, retries=retries)
        )


async def gather_limited(work: Iterable[Awaitable[T]]) -> list[T]:
    """A few at a time. All run to their end, and then the first error is raised."""
    slots = asyncio.Semaphore(_AT_ONCE)

    async def one(each: Awaitable[T]) -> T:
        async with slots:
            return await each

    results = []
    for result in await asyncio.gather(*map(one, work), return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results


class ObjectStore:
    def __init__(self, transport: StoreTransport) -> None:
        self._transport, self._request = transport, transport.request

    @property
    def bucket(self) -> Bucket:
        """With the region in which it was found."""
        return self._transport.bucket

    async def page(self, prefix: str, after: str = "", most: int = 1000) -> tuple[list[StoredObject], str]:
        """Also gives the `after` of the next page, if there is one."""
        query = {"list-type": "2", "prefix": prefix, "max-keys": str(most), "encoding-type": "url"}
        top = self._xml(
            await self._request("GET", query=query | ({"continuation-token": after} if after else {}))
        )
        decode = unquote_plus if _text(top, "EncodingType") == "url" else str
        found = [
            StoredObject(
                decode(_text(it, "Key")), _number(it, "Size"), _etag(it, "ETag"), _time(it, "LastModified")
            )
            for it in top.iterfind("{*}Contents")
        ]
        return found, _text(top, "NextContinuationToken") if _text(top, "IsTruncated") == "true" else ""

    async def pages(self, prefix: str = "") -> AsyncIterator[list[StoredObject]]:
        found, after = await self.page(prefix)
        yield found
        while after:
            before = after
            found, after = await self.page(prefix, after)
            if after == before:
                raise Unreachable(f"{self.bucket.url} lists the same page again and again. Try again later.")
            yield found

    async def stat(self, key: str) -> StoredObject | None:
        try:
            headers = (await self._request("HEAD", key)).headers
        except NotInStore:
            return None
        size, etag = int(headers.get("content-length", 0)), headers.get("etag", "").strip('"')
        return StoredObject(key, size, etag, _epoch(headers.get("last-modified", "")))

    async def read(self, stored: StoredObject, start: int, size: int) -> bytes:
        headers = {"range": f"bytes={start}-{start + size - 1}"}
        if self.bucket.dialect == "gcs":  # or it would unpack what is stored compressed
            headers["accept-encoding"] = "gzip"
        answer = await self._request("GET", stored.key, headers=headers, limit=size)
        if len(answer.body) != size or answer.headers.get("etag", stored.etag).strip('"') != stored.etag:
            raise InvalidRequest(f"{stored.key} changed in {self.bucket.url} while it was copied. Try again.")
        return answer.body

    async def put(self, key: str, data: bytes) -> str:
        """Returns its etag."""
        return (await self._request("PUT", key, body=data)).headers.get("etag", "").strip('"')

    async def begin_parts(self, key: str) -> str:
        return _text(self._xml(await self._request("POST", key, {"uploads": ""})), "UploadId")

    async def put_part(self, key: str, upload: str, number: int, data: bytes) -> str:
        query = {"partNumber": str(number), "uploadId": upload}
        return (await self._request("PUT", key, query, body=data)).headers.get("etag", "")

    async def join_parts(self, key: str, upload: str, parts: Sequence[str]) -> str:
        listed = "".join(
            f"<Part><PartNumber>{number}</PartNumber><ETag>{escape(etag)}</ETag></Part>"
            for number, etag in enumerate(parts, 1)
        )
        body = f"<CompleteMultipartUpload>{listed}</CompleteMultipartUpload>".encode()
        top = self._xml(await self._request("POST", key, {"uploadId": upload}, body=body))
        # It can fail after it has said 200.
        if top.tag.endswith("Error"):
            raise Unreachable(f"{self.bucket.url} could not store {key}: {_text(top, 'Message')}")
        return _etag(top, "ETag")

    async def drop_parts(self, key: str, upload: str) -> None:
        with suppress(ProviderError):
            await self._request("DELETE", key, {"uploadId": upload})

    async def create(self, mark: str) -> bool:
        """Returns whether the store took the mark, by which `marked` knows this very bucket later."""
        bucket, body = self.bucket, b""
        if bucket.dialect == "gcs":
            if not bucket.account:
                raise InvalidRequest(f"To make {bucket.url}, set data.gcs.project in the config.")
            await self._request("PUT", headers={"x-goog-project-id": bucket.account})
            return False
        if not bucket.endpoint and bucket.region not in ("", "us-east-1"):
            place = f"<LocationConstraint>{bucket.region}</LocationConstraint>"
            body = f"<CreateBucketConfiguration>{place}</CreateBucketConfiguration>".encode()
        await self._request("PUT", body=body)
        tags = (
            f"<Tagging><TagSet><Tag><Key>{_MARK}</Key><Value>{mark}</Value></Tag></TagSet></Tagging>".encode()
        )
        with suppress(ProviderError):
            await self._request("PUT", query={"tagging": ""}, body=tags, headers=_md5(tags))
            return await self.marked() == mark
        return False

    async def marked(self) -> str:
        try:
            top = self._xml(await self._request("GET", query={"tagging": ""}))
        except NotInStore:
            return ""
        return next(
            (_text(tag, "Value") for tag in top.iterfind(".//{*}Tag") if _text(tag, "Key") == _MARK), ""
        )

    async def destroy(self) -> None:
        """The bucket, with all that is in it."""
        folders: set[str] = set()
        with suppress(NotInStore):
            async for found in self.pages():
                await self._remove_all([stored.key for stored in found])
                folders |= {it.key[: at + 1] for it in found for at, c in enumerate(it.key) if c == "/"}
            try:
                await self._request("DELETE")
            except InvalidRequest:
                # A store that is built on folders may still have those.
                for folder in sorted(folders, reverse=True):
                    await self._remove(folder)
                await self._request("DELETE")

    async def _remove_all(self, keys: Sequence[str]) -> None:
        """In one request where the store has that, and XML can hold the names."""
        if keys and self.bucket.dialect == "s3" and all(map(str.isprintable, keys)):
            listed = "".join(f"<Object><Key>{escape(key)}</Key></Object>" for key in keys)
            body = f"<Delete><Quiet>true</Quiet>{listed}</Delete>".encode()
            with suppress(InvalidRequest):
                answer = await self._request("POST", query={"delete": ""}, body=body, headers=_md5(body))
                if b"<Error>" not in answer.body:
                    return
        await gather_limited(map(self._remove, keys))

    async def _remove(self, key: str) -> None:
        with suppress(NotInStore):
            await self._request("DELETE", key)

    def _xml(self, answer: StoreResponse) -> ElementTree.Element:
        with suppress(ElementTree.ParseError):
            if b"<!DOCTYPE" not in answer.body and (top := ElementTree.fromstring(answer.body)).tag != "html":
                return top
        raise InvalidRequest(
            f"What answers for {self.bucket.url} is not an object store. Check the endpoint."
        )


class AzureBlobStore(ObjectStore):
    async def page(self, prefix: str, after: str = "", most: int = 1000) -> tuple[list[StoredObject], str]:
        query = {
            "restype": "container",
            "comp": "list",
            "maxresults": str(most),
            "prefix": prefix,
            "marker": after,
        }
        top = self._xml(
            await self._request("GET", query={name: text for name, text in query.items() if text})
        )
        found = []
        for blob in top.iterfind("Blobs/Blob"):
            name = _text(blob, "Name")
            name = unquote(name) if blob.find("Name[@Encoded='true']") is not None else name
            name += "/" * (_text(blob, "ResourceType") == "directory")
            size, etag = _number(blob, "Content-Length"), _etag(blob, "Etag")
            found.append(StoredObject(name, size, etag, _time(blob, "Last-Modified")))
        return found, _text(top, "NextMarker")

    async def put(self, key: str, data: bytes) -> str:
        answer = await self._request("PUT", key, body=data, headers={"x-ms-blob-type": "BlockBlob"})
        return answer.headers.get("etag", "").strip('"')

    async def begin_parts(self, key: str) -> str:
        return ""

    async def put_part(self, key: str, upload: str, number: int, data: bytes) -> str:
        block = base64.b64encode(b"%09d" % number).decode()
        await self._request("PUT", key, {"comp": "block", "blockid": block}, body=data)
        return block

    async def join_parts(self, key: str, upload: str, parts: Sequence[str]) -> str:
        body = f"<BlockList>{''.join(f'<Latest>{block}</Latest>' for block in parts)}</BlockList>".encode()
        return (
            (await self._request("PUT", key, {"comp": "blocklist"}, body=body))
            .headers.get("etag", "")
            .strip('"')
        )

    async def drop_parts(self, key: str, upload: str) -> None:
        """Azure drops blocks that no list names."""

    async def create(self, mark: str) -> bool:
        await self._request("PUT", query={"restype": "container"}, headers={f"x-ms-meta-{_MARK}": mark})
        return True

    async def marked(self) -> str:
        return (await self._request("HEAD", query={"restype": "container"})).headers.get(
            f"x-ms-meta-{_MARK}", ""
        )

    async def destroy(self) -> None:
        with suppress(NotInStore):
            await self._request("DELETE", query={"restype": "container"})


def _md5(body: bytes) -> dict[str, str]:
    return {"content-md5": base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()}


def _text(element: ElementTree.Element, name: str) -> str:
    return element.findtext(f".//{{*}}{name}") or ""


def _number(element: ElementTree.Element, name: str) -> int:
    return parse_uint(_text(element, name)) or 0


def _etag(element: ElementTree.Element, name: str) -> str:
    return _text(element, name).strip('"')


def _time(element: ElementTree.Element, name: str) -> int:
    return _epoch(_text(element, name))


def _epoch(text: str) -> int:
    try:
        parsed = datetime.fromisoformat(text) if text[:1].isdecimal() else parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return 0
    return max(0, int(parsed.timestamp()))
