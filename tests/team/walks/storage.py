"""Named storage. Its endpoint is one that the server may not contact, and its bucket is not skyhop's."""

from skyhop.spec.types import Bucket
from skyhop.store import storage
from tests.team.walk import CALLER, LOGGED_IN, OWNERS, Walk

_ENDPOINT = "https://store.invalid"
_NAMED = {"caller": CALLER, "name": "alices"}

WALKS = [
    Walk("GET /api/v1/storage", LOGGED_IN),
    Walk("POST /api/v1/storage/open", OWNERS, body={**_NAMED, "login": {"store": "none"}}),
    Walk("POST /api/v1/storage/{name}/objects", OWNERS),
    Walk("POST /api/v1/storage/{name}/close", OWNERS, body={"is_whole": True}),
    Walk("POST /api/v1/storage/delete", OWNERS, body=_NAMED),
]


def seed(db):
    bucket = Bucket("s3", "s3://alices", "alices", endpoint=_ENDPOINT)
    storage.save(db, storage.NamedStorage("alices", "alice", "s3", bucket, 0))
