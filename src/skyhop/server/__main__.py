"""The server process. The client starts it on first use."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import resource
import socket
import sys
import warnings
from contextlib import suppress
from logging.handlers import RotatingFileHandler

from skyhop.server.claim import claim, publish
from skyhop.spec.errors import SkyhopError
from skyhop.wire.home import Address, Home

_log = logging.getLogger("skyhop.server")
_CHECK_INTERVAL_S = 5


def main() -> int:
    home = Home()
    os.environ["SKYHOP_HOME"] = str(home.path)
    try:
        listener, address = claim(home)
        _start_logging(home)
        _allow_many_files()
        asyncio.run(_serve(home, listener, address))
    except (SkyhopError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        pass
    return 0


async def _serve(home: Home, listener: socket.socket, address: Address) -> None:
    # Slow to import, so only once the folder is known to be ours.
    import uvicorn

    from skyhop.server.app import create_app
    from skyhop.server.context import running
    from skyhop.store.database import Database

    def stop() -> None:
        server.should_exit = True

    db = Database.open(home.path / "state.db", on_network_disk=address.on_network_disk)
    async with running(home, db, stop) as context:
        config = uvicorn.Config(
            create_app(context),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="wsproto",
            ws_ping_timeout=None,  # a client that is suspended keeps its tunnels
            timeout_keep_alive=60,
            timeout_graceful_shutdown=0,  # streams never end by themselves, and their clients resume
        )
        server = uvicorn.Server(config)
        gc.freeze()
        publish(home, address)
        _log.info("skyhop %s serves %s as process %d", address.version, home.path, address.pid)
        serving = asyncio.create_task(server.serve([listener]))
        while not (await asyncio.wait([serving], timeout=_CHECK_INTERVAL_S))[0]:
            if home.address() != address or not os.path.exists(address.socket):
                _log.warning("Stopping, because the state folder or the socket was removed")
                stop()
            elif address.on_network_disk:
                home.address_file.touch()
        if home.address() == address:
            home.address_file.unlink()
        with suppress(FileNotFoundError):
            os.unlink(address.socket)
    db.close()
    _log.info("Stopped")


def _start_logging(home: Home) -> None:
    handlers: list[logging.Handler] = [RotatingFileHandler(home.server_log, maxBytes=10 << 20, backupCount=2)]
    if "--detached" not in sys.argv:
        handlers.append(logging.StreamHandler())
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", handlers=handlers)
    logging.captureWarnings(True)
    warnings.filterwarnings("ignore", module="asyncssh")  # of ciphers that it still offers, and we never use
    for chatty in ("alembic", "uvicorn", "asyncssh"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    logging.getLogger("uvicorn.error").addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    """Streams that are cut off at shutdown are not errors."""
    cancelled = record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError)
    return not cancelled and "graceful shutdown" not in record.getMessage()


def _allow_many_files() -> None:
    """Each node and each follower holds a few, and macOS allows 256 by default."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(10240, hard if hard > 0 else 10240)), hard))


if __name__ == "__main__":
    sys.exit(main())
