"""Named storage: listing it, filling it and deleting it. `wire/storage.py` describes the requests."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response
from msgspec.structs import replace
from sqlalchemy import Connection

from skyhop.control.buckets import named
from skyhop.control.buckets.policy import resolve_login
from skyhop.server.calls import access_of, body, context, reply, user
from skyhop.server.guard import allow, who
from skyhop.spec import stores
from skyhop.spec.errors import InvalidTaskError, NotSupportedError, SkyhopError
from skyhop.spec.redaction import hide_in_stored_command
from skyhop.store import storage
from skyhop.store.storage import NamedStorage
from skyhop.wire.storage import CloseCall, DeleteCall, Deleted, OpenCall, Opened, StorageRecord, StorageStatus

router = APIRouter(prefix="/api/v1")

# A bucket may hold far more than was ever uploaded. What is not listed is sent again.
_MAX_LISTED = 1_000_000


@router.get("/storage")
@allow("viewer", reply=list[StorageRecord])
async def list_storage(request: Request) -> Response:
    me = who(request)
    found, users = await context(request).deps.db.run(lambda db: (storage.find(db), named.users(db)))
    return reply([_record(row, users.get(row.name, [])) for row in found if me.sees(row.user, row.workspace)])


@router.post("/storage/open")
@allow("user", call=OpenCall, reply=Opened)
async def open_storage(request: Request) -> Response:
    from skyhop.control.buckets.objects import open_bucket

    call, deps = await body(request, OpenCall), context(request).deps
    if row := await deps.db.run(lambda db: storage.get(db, call.name)):
        who(request).must_own(f"Storage {row.name}", row.user)
    if (store := call.login.store) not in stores.SCHEMES:
        raise NotSupportedError(f"skyhop has no store {store}. Use one of {', '.join(stores.SCHEMES)}.")
    access = access_of(request, call.caller)
    bucket = stores.locate(
        stores.BucketAddress(store, call.name), await resolve_login(access, store, "", call.login)
    )
    owner = row.user if row else user(request)
    _, bucket = await named.StorageClaim(
        deps,
        access,
        owner,
        store,
        bucket,
        call.persistent,
        filling=True,
        command=call.caller.command_to_show(),
    ).settle()
    listed: dict[str, tuple[int, str]] = {}
    async with open_bucket(bucket) as objects:
        async for page in objects.pages():
            listed |= {stored.key: (stored.size, stored.etag) for stored in page}
            if len(listed) >= _MAX_LISTED:
                break
    return reply(Opened(bucket.url, listed))


@router.post("/storage/{name}/objects")
@allow("user", call="application/octet-stream", reply=dict[str, str], audited=False)
async def put_objects(request: Request, name: str) -> Response:
    from skyhop.control.buckets.objects import open_bucket
    from skyhop.control.buckets.upload import BucketUploader

    row = await context(request).deps.db.run(lambda db: _touch(request, db, name, StorageStatus.INIT))
    chunks = request.stream()
    try:
        async with open_bucket(row.bucket) as objects:
            return reply(await BucketUploader(objects, chunks).run())
    except SkyhopError:
        # A client that is still sending would see a broken connection, and not the reason.
        async for _ in chunks:
            pass
        raise


@router.post("/storage/{name}/close")
@allow("user", call=CloseCall, audited=False)
async def close_storage(request: Request, name: str) -> Response:
    status = StorageStatus.READY if (await body(request, CloseCall)).is_whole else StorageStatus.UPLOAD_FAILED
    await context(request).deps.db.run(lambda db: _touch(request, db, name, status))
    return reply({})


@router.post("/storage/delete")
@allow("user", call=DeleteCall, reply=Deleted)
async def delete_storage(request: Request) -> Response:
    call, urls = await body(request, DeleteCall), []

    def check(db: Connection, row: NamedStorage) -> bool:
        who(request).must_own(f"Storage {row.name}", row.user)
        if users := named.users(db, by_url=not call.purge).get(row.name):
            raise InvalidTaskError(
                f"The storage {row.name} is in use by {', '.join(users[:5])}. End that first."
            )
        if call.login and call.login.keys and call.login.store == row.store:
            now = stores.locate(
                stores.BucketAddress(row.store, row.name, account=row.bucket.account), call.login
            )
            if now.endpoint == row.bucket.endpoint:
                row.bucket = replace(row.bucket, keys=now.keys)
        row.is_ours &= not call.purge
        urls.append(row.bucket.url)
        return True

    if (with_bucket := await named.delete(context(request).deps, call.name, check)) is None:
        raise _unknown(call.name)
    return reply(Deleted(urls[0], with_bucket))


def _touch(request: Request, db: Connection, name: str, status: StorageStatus) -> NamedStorage:
    if (row := storage.get(db, name)) is None:
        raise _unknown(name)
    who(request).must_own(f"Storage {name}", row.user)
    row.status, row.claimed_at = status, context(request).deps.clock()
    storage.save(db, row)
    return row


def _unknown(name: str) -> InvalidTaskError:
    return InvalidTaskError(f"There is no storage named {name}. `skyhop storage ls` lists what there is.")


def _record(row: NamedStorage, users: list[str]) -> StorageRecord:
    return StorageRecord(
        name=row.name,
        launched_at=int(row.created_at),
        store=[row.store.upper()],
        last_use=hide_in_stored_command(row.last_use),
        status=row.status,
        url=row.bucket.url,
        user_name=row.user,
        workspace=row.workspace,
        is_sky_managed=row.is_ours,
        persistent=row.persistent,
        used_by=users,
        error_message=row.reason or None,
    )
