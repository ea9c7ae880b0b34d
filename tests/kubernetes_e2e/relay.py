"""Plain HTTP on loopback, passed on to the cluster's API server, so that a test can see each request."""

import asyncio
import base64
import re
import ssl
import threading
from contextlib import suppress
from urllib.parse import urlsplit

_REQUEST = re.compile(rb"(GET|POST|PUT|PATCH|DELETE) (/\S*) HTTP/1\.1\r\n")


class Relay:
    """A request for which `hold(method, path)` is true takes effect, but is never answered."""

    def __init__(self, kube):
        self.requests, self.held, self.hold = [], [], None
        self._kube = kube
        config = kube.config()
        cluster, self._user = config["clusters"][0]["cluster"], config["users"][0]["user"]
        self._target = urlsplit(cluster["server"])
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._tls.load_verify_locations(
            cadata=base64.b64decode(cluster["certificate-authority-data"]).decode()
        )
        if "client-key-data" in self._user:
            pem = kube.folder / "relay.pem"
            pem.touch(0o600)
            pem.write_bytes(
                b"".join(base64.b64decode(self._user[f"client-{k}-data"]) for k in ("certificate", "key"))
            )
            self._tls.load_cert_chain(pem)

    def __enter__(self):
        listening = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._listen(listening)), daemon=True)
        self._thread.start()
        assert listening.wait(30)
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    async def _listen(self, listening):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        user = {key: value for key, value in self._user.items() if key == "token"}
        self.kubeconfig = self._kube.write_kubeconfig("relayed", user=user, cluster={"server": url})
        listening.set()
        await self._stop.wait()
        server.close()

    async def _serve(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection(
            self._target.hostname, self._target.port, ssl=self._tls
        )
        holding = []

        async def forward():
            while data := await reader.read(65536):
                if match := _REQUEST.match(data):
                    request = (match[1].decode(), match[2].decode())
                    self.requests.append(request)
                    if self.hold and self.hold(*request):
                        holding.append(request)
                far_writer.write(data)

        async def back():
            while data := await far_reader.read(65536):
                if holding:
                    self.held += holding
                    await self._stop.wait()
                writer.write(data)

        tasks = [asyncio.create_task(forward()), asyncio.create_task(back())]
        with suppress(asyncio.CancelledError):
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        writer.close()
        far_writer.transport.abort()
        await asyncio.gather(*tasks, return_exceptions=True)
