"""The server process. The client starts it on first use."""

from __future__ import annotations

import asyncio
import errno
import gc
import logging
import os
import resource
import signal
import socket
import sys
import warnings
from contextlib import AsyncExitStack, closing, suppress
from functools import partial
from logging.handlers import RotatingFileHandler

from skyhop.common.log_limit import should_log
from skyhop.common.tasks import TaskSet
from skyhop.server import logformat
from skyhop.server.ha import pairing, supervisor
from skyhop.server.instance_lock import claim, publish
from skyhop.spec.config_files import SERVER_CONFIG_VARIABLE
from skyhop.spec.errors import SkyhopError
from skyhop.spec.exhaustion import exhausted_resource
from skyhop.wire import listening
from skyhop.wire.home import Address, Home
from skyhop.wire.listening import Listening

_log = logging.getLogger("skyhop.server")
_CHECK_INTERVAL_S = 5


def main() -> int:
    home = Home()
    os.environ["SKYHOP_HOME"] = str(home.path)
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])  # `api start --foreground` blocks it
        listener, address = claim(home)
        _start_logging(home)
        _raise_file_limit()
        listeners, public = [listener], _listen_flag() or listening.load(home)
        if public:
            tcp, public = _listen_on_tcp(home, public)
            listeners.append(tcp)
        url = pairing.database_url(home)
        worker = supervisor.fork_workers(url, home.run / "worker") if url else None
        asyncio.run(_serve(home, listeners, address, public, worker))
    except (SkyhopError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        pass
    return 0


def _listen_flag() -> Listening | None:
    if "--listen" not in sys.argv:
        return None
    host, port = sys.argv[sys.argv.index("--listen") + 1 :][:2]
    return listening.from_flags(host, int(port))


def _listen_on_tcp(home: Home, public: Listening) -> tuple[socket.socket, Listening]:
    from skyhop.control import team_config

    if public.config:  # the command that starts it again after a crash may lack the variable
        os.environ[SERVER_CONFIG_VARIABLE] = public.config
    team_config.read()  # with a mistake in it, the server would run without its rules
    family = socket.AF_INET6 if ":" in public.host else socket.AF_INET
    try:
        tcp = socket.create_server(
            (public.host, public.port), family=family, backlog=2048, dualstack_ipv6=public.host == "::"
        )
    except (OSError, ValueError) as error:
        raise SkyhopError(
            f"Cannot listen on {public.host} port {public.port}: {str(error).partition(' (while')[0]}. "
            "Give another --host or --port to `skyhop api start --deploy`."
        ) from None
    public = Listening(public.host, tcp.getsockname()[1], public.config)
    listening.save(home, public)
    return tcp, public


async def _serve(
    home: Home,
    listeners: list[socket.socket],
    address: Address,
    public: Listening | None,
    worker: supervisor.ReplicaWorker | None,
) -> None:
    # Slow to import, so only once the folder is known to be ours.
    from skyhop.server.app import application
    from skyhop.server.listeners import Listeners

    web, prints = Listeners(), "--detached" not in sys.argv
    lead = partial(
        application, home, stop=web.stop, listening=public, open_loopback=web.open_loopback, prints=prints
    )
    async with AsyncExitStack() as stack:
        if worker:  # on PostgreSQL, it leads only once it holds the lease
            from skyhop.server.ha.replica import ServerReplica

            running = ServerReplica(home, worker, lead, web.stop).running()
        else:
            running = lead(stack.enter_context(closing(pairing.open_sqlite(home))))
        app = await stack.enter_async_context(running)
        tasks = await stack.enter_async_context(TaskSet())
        gc.freeze()
        gc.set_threshold(10_000)  # a burst of calls holds thousands of objects that are about to go anyway
        serving = tasks.spawn(web.serve_app(app, listeners))
        publish(home, address)
        _log.info("skyhop %s serves %s as process %d", address.version, home.path, address.pid)
        if public:
            _log.info("It listens on %s port %d", public.host, public.port)
        while not (await asyncio.wait([serving], timeout=_CHECK_INTERVAL_S))[0]:
            if _was_removed(home, address):
                _log.warning("Stopping, because the state folder or the socket was removed")
                web.stop()
        with suppress(OSError):  # the next server removes it
            if home.address() == address:
                home.address_file.unlink()
        with suppress(FileNotFoundError):
            os.unlink(address.socket)
    _log.info("Stopped")


def _was_removed(home: Home, address: Address) -> bool:
    """Whether the socket or address is known to be gone. On a network disk, it also touches the address."""
    try:
        os.stat(address.socket)
        if home.address() != address:
            return True
        if address.on_network_disk:
            os.utime(home.address_file)
    except (FileNotFoundError, NotADirectoryError):
        return True
    except OSError as error:
        if exhausted_resource(error) or should_log("state folder"):
            _log.warning("Cannot read the state folder", exc_info=error)
        return error.errno == errno.ESTALE  # how NFS says that another host removed it
    return False


def _start_logging(home: Home) -> None:
    handlers: list[logging.Handler] = [RotatingFileHandler(home.server_log, maxBytes=10 << 20, backupCount=2)]
    if "--detached" not in sys.argv:
        handlers.append(logging.StreamHandler())
    logging.basicConfig(level=logging.INFO, handlers=handlers)
    logformat.apply(handlers)
    logging.raiseExceptions = False  # on a full disk, each line would become a traceback on stderr
    logging.captureWarnings(True)
    warnings.filterwarnings("ignore", module="asyncssh")  # of ciphers that it still offers, and we never use
    # FastAPI hides these itself, but with a filter that another thread can undo.
    warnings.filterwarnings("ignore", module="pydantic")
    for name in ("alembic", "uvicorn", "asyncssh", "azure"):
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("uvicorn.error").addFilter(_is_worth_logging)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Filters uvicorn's log: streams cut off at shutdown are no errors, and anyone can send junk."""
    if record.levelno == logging.WARNING:
        return should_log(str(record.msg))
    cancelled = record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError)
    return not cancelled and "graceful shutdown" not in record.getMessage()


def _raise_file_limit() -> None:
    """Raises the open-file limit. Each node and follower holds a few, and macOS allows 256 by default."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(10240, hard if hard > 0 else 10240)), hard))


if __name__ == "__main__":
    sys.exit(main())
