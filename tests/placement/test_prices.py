import asyncio
import os
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from skyhop.placement.plan import Access
from skyhop.providers.prices import PriceList, catalog
from skyhop.spec.errors import AccessDenied, Unreachable
from tests.catalogs import machine, write_catalog

G2 = machine("g2", "us-central1-a", 0.7, spot=0.2, gpus="L4:1")


def load(env, cloud="gcp", **options):
    return asyncio.run(catalog(Access(env), cloud, by_zone=cloud == "gcp", **options))


def test_rows_become_offers(tmp_path):
    env = write_catalog(
        tmp_path,
        "gcp",
        G2,
        machine("a2", "us-central1-b", None, spot=1.5, gpus="A100:1", gpu_memory=80, cpu_arch="arm"),
        machine("a4", "us-central1-b", 90, gpus="B200:8", flags="gcp-a4"),
        machine("v5p-8", "us-east5-a", 16, gpus="v5p-8:1", gpu_vendor="google"),
    )
    assert [(it.region, it.zone, it.accelerator, it.price, it.spot_price, it.is_arm) for it in load(env)] == [
        ("us-central1", "us-central1-a", "L4", 0.7, 0.2, False),
        ("us-central1", "us-central1-b", "A100-80GB", None, 1.5, True),
    ]
    assert load(env, flags=["gcp-a4"])[-1].instance_type == "a4"


def test_a_slice_of_a_gpu_is_not_offered_as_a_whole_one(tmp_path):
    sizes = {
        "g4-24": ("RTXPRO6000", 48),
        "g4-48": ("RTXPRO6000", 96),
        "a2": ("A100", 40),
        "a2u": ("A100", 80),
    }
    rows = [
        machine(name, "us-east1-b", 1, gpus=f"{gpu}:1", gpu_memory=gb) for name, (gpu, gb) in sizes.items()
    ]
    assert [it.instance_type for it in load(write_catalog(tmp_path, "gcp", *rows))] == ["g4-48", "a2", "a2u"]


def test_a_catalog_saved_by_a_spreadsheet_is_read(tmp_path):
    env, path = write_catalog(tmp_path, "gcp", G2), tmp_path / "gcp.csv"
    plain = load(env)
    path.write_bytes(
        b"\xef\xbb\xbf"
        + path.read_bytes().replace(b"True", b"TRUE").replace(b",", b"; ").replace(b"price", b"Price")
        + b"\r\n\r\n"
    )
    assert load(env) == plain


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "no machine"),
        (b"a,b\n1,2\n", "no column"),
        ("a".encode("utf-16"), "utf-8"),
    ],
)
def test_a_bad_catalog_names_the_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "gcp.csv").write_bytes(content)
    with pytest.raises(Unreachable, match=f"GCP cannot be loaded from {tmp_path}.*{cause}"):
        load({"GPUHUNT_CATALOG_DIR": str(tmp_path)})


def test_a_bad_row_of_a_local_catalog_is_named(tmp_path):
    with pytest.raises(Unreachable, match=r"line 4: .*'1,5'"):
        load(write_catalog(tmp_path, "gcp", G2, machine("n2", "us-east5-a", "1,5")))


def test_the_feed_is_downloaded(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    expected = load(write_catalog(tmp_path, "oci", G2), "oci")
    write_catalog(tmp_path, "oci", G2, machine("broken", "r", "nan"), machine("broken", "r", 1, cpus="?"))
    (tmp_path / "oci" / "20260101-1").mkdir(parents=True)
    (tmp_path / "oci" / "version").write_text("20260101-1\n")
    with zipfile.ZipFile(tmp_path / "oci" / "20260101-1" / "catalog.zip", "w") as archive:
        archive.write(tmp_path / "oci.csv", "oci.csv")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as feed:
        threading.Thread(target=feed.serve_forever, args=[0.01]).start()
        env = {"GPUHUNT_CATALOG_URL": f"http://127.0.0.1:{feed.server_port}", "GPUHUNT_CATALOG_DIR": ""}
        try:
            assert load(env, "oci") == expected
            with pytest.raises(Unreachable, match="404"):
                load(env, "aws")
        finally:
            feed.shutdown()


def test_prices_are_fetched_once_and_outlast_the_feed(tmp_path, monkeypatch):
    monkeypatch.setattr("skyhop.providers.prices._REFRESH_WAIT_S", 0.01)
    monkeypatch.delenv("GPUHUNT_CATALOG_DIR", raising=False)
    offers, now, answers = load(write_catalog(tmp_path, "gcp", G2)), [1000], []

    async def fetch(access):
        if isinstance(answer := answers.pop(), Exception):
            raise answer
        return await asyncio.Future() if answer == "hang" else answer

    async def priced_at(prices):
        return (await prices.offers(Access(), "us-central1"))[0].priced_at

    def restart():
        return PriceList(tmp_path / "state", fetch, max_age_s=100, clock=lambda: now[0])

    async def story():
        answers[:] = [offers, Unreachable("offline")]
        with pytest.raises(Unreachable):
            await priced_at(prices := restart())
        assert await asyncio.gather(priced_at(prices), priced_at(prices)) == [1000, 1000]
        assert await priced_at(restart()) == 1000

        now[0], answers[:] = 2000, ["hang", AccessDenied("revoked"), Unreachable("offline")]
        prices = restart()
        assert [await priced_at(prices), await priced_at(prices)] == [1000, 1000]
        with pytest.raises(AccessDenied):
            await priced_at(restart())
        prices = restart()
        assert await priced_at(prices) == 1000
        await prices.close()

        (tmp_path / "state" / "prices.json").write_text("[{")
        answers[:] = [offers]
        assert await priced_at(restart()) == 2000

    asyncio.run(story())


def test_an_edit_to_a_local_catalog_shows_at_once(tmp_path):
    prices = PriceList(tmp_path / "state", lambda access: catalog(access, "gcp"))

    async def price_after_writing(price):
        env = write_catalog(tmp_path, "gcp", machine("n2", "us-central1-a", price))
        os.utime(tmp_path / "gcp.csv", (price, price))
        return (await prices.offers(Access(env)))[0].price

    async def story():
        return [await price_after_writing(1), await price_after_writing(2)]

    assert asyncio.run(story()) == [1, 2]
