"""Which remote server this client talks to, if any, with what token, and how a connection to it is made."""

from __future__ import annotations

import os
import re
import socket
from contextlib import suppress
from urllib.parse import SplitResult, unquote, urlsplit

import msgspec

from skyhop.common.files import decode_text, write_atomic
from skyhop.spec import config_files
from skyhop.spec.errors import ApiServerConnectionError, InvalidSkyPilotConfigError, NotLoggedInError
from skyhop.spec.exhaustion import exhausted_resource
from skyhop.wire.home import Home

ENDPOINT_VARIABLES = ("SKYHOP_API_SERVER_ENDPOINT", "SKYPILOT_API_SERVER_ENDPOINT")
TOKEN_VARIABLES = ("SKYHOP_SERVICE_ACCOUNT_TOKEN", "SKYPILOT_SERVICE_ACCOUNT_TOKEN")

_CONNECT_TIMEOUT_S = 10
_UNSENT_BYTES = 128 << 10


class SavedLogin(msgspec.Struct, omit_defaults=True):
    """What `api login` keeps. A token goes only to the server that it was given for."""

    endpoint: str | None = None
    tokens: dict[str, str] = {}


class RemoteServer(msgspec.Struct, frozen=True):
    url: str  # with its path prefix, and no slash at the end
    token: str | None
    source: str  # what named it

    def __repr__(self) -> str:
        return f"RemoteServer(url={self.url!r})"

    @property
    def is_loopback(self) -> bool:
        return bool(re.fullmatch(r"localhost|::1|127(\.\d+){3}", urlsplit(self.url).hostname or ""))

    @property
    def token_variable(self) -> str | None:
        holders = (name for name in TOKEN_VARIABLES if os.environ.get(name, "").strip() == self.token)
        return next(holders, None)

    def connect(self, timeout_s: float = _CONNECT_TIMEOUT_S) -> socket.socket:
        """Opens a connection. Raises OSError for a failure that is worth retrying."""
        parts = urlsplit(self.url)
        try:
            if parts.scheme == "https":
                connection = self._connect_tls(parts.hostname or "", parts.port or 443, timeout_s)
            else:
                connection = socket.create_connection((parts.hostname, parts.port or 80), timeout_s)
        except socket.gaierror as error:
            if error.errno == socket.EAI_AGAIN:
                raise
            raise self._connection_error(error) from None
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # With megabytes queued in the kernel, a slow link would look like one that has stopped.
        with suppress(OSError):  # some sandboxes lack it
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        return connection

    def _connect_tls(self, host: str, port: int, timeout_s: float) -> socket.socket:
        import ssl
        from base64 import b64encode
        from http.client import HTTPException, HTTPSConnection

        if proxy := self._proxy():
            login = b64encode(unquote(f"{proxy.username}:{proxy.password or ''}").encode()).decode()
            headers = {"Proxy-Authorization": f"Basic {login}"} if proxy.username else {}
            connection = HTTPSConnection(proxy.hostname or "", proxy.port or 80, timeout=timeout_s)
            connection.set_tunnel(host, port, headers)
        else:
            connection = HTTPSConnection(host, port, timeout=timeout_s)
        try:
            connection.connect()
        except HTTPException:
            raise ConnectionError("the proxy's reply is not HTTP") from None
        except ssl.SSLCertVerificationError as error:
            raise ApiServerConnectionError(
                f"The certificate of {urlsplit(self.url).netloc} is not trusted: "
                f"{error.verify_message.rstrip('.')}. SSL_CERT_FILE can name your own authority's."
            ) from None
        except ssl.SSLError as error:
            if isinstance(error, ssl.SSLEOFError):
                raise
            raise self._connection_error(error) from None
        connected: socket.socket = connection.sock
        return connected

    def _connection_error(self, error: OSError) -> ApiServerConnectionError:
        is_plain = getattr(error, "reason", None) in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")
        cause = "it does not speak TLS, so write http:// or give its proxy" if is_plain else error.strerror
        return ApiServerConnectionError(
            f"Cannot connect to {self.url}: {cause}. The address is from {self.source}."
        )

    def _proxy(self) -> SplitResult | None:
        from skyhop.net.proxy import proxy_for

        try:
            proxy = proxy_for(self.url, os.environ)
        except ValueError as error:
            raise ApiServerConnectionError(f"Cannot connect to {self.url}: {error}.") from None
        return urlsplit(proxy) if proxy else None


def find() -> RemoteServer | None:
    """The team's server that calls go to, if any. Variables beat `api login`, which beats the config."""
    saved = load_login()
    for name in ENDPOINT_VARIABLES:
        if os.environ.get(name, "").strip():
            return server_at(os.environ[name], name)
    if saved.endpoint:
        return server_at(saved.endpoint, "`skyhop api login`")
    path, settings = _configured()
    return server_at(settings["endpoint"], path) if "endpoint" in settings else None


def server_at(endpoint: str, source: str) -> RemoteServer:
    """The server at `endpoint`, with its token from a variable, the saved login or the user's config."""
    url = clean_url(endpoint, source)
    token = next(filter(None, map(os.environ.get, TOKEN_VARIABLES)), None) or load_login().tokens.get(url)
    if token is None:
        path, settings = _configured()
        if clean_url(settings.get("endpoint", url), path) == url:
            token = settings.get("service_account_token")
    return RemoteServer(url, token and clean_token(token), source)


def clean_url(endpoint: str, source: str) -> str:
    text = endpoint.strip().rstrip("/")
    with suppress(ValueError):
        parts = urlsplit(text)
        if parts.username is not None:
            raise InvalidSkyPilotConfigError(
                f"The address from {source} holds a user name. skyhop logs in by token: leave the name out."
            )
        is_plain = re.fullmatch(r"[!-~]+", text) and not parts.query and not parts.fragment
        if is_plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            parts.hostname.encode("idna")  # refuses empty and long labels
            return f"{parts.scheme}://{parts.netloc.lower()}{parts.path}"
    raise InvalidSkyPilotConfigError(
        f"The address from {source} is not a server's URL. Write it as https://HOST[:PORT][/PREFIX]."
    )


def clean_token(token: str) -> str:
    if not re.fullmatch(r"sky_[!-~]+", token := token.strip().lstrip("\ufeff")):
        raise NotLoggedInError("That is not a token: one starts with sky_, and has no spaces.")
    return token


def load_login() -> SavedLogin:
    path = Home().path / "login.json"
    try:
        return msgspec.json.decode(path.read_bytes(), type=SavedLogin)
    except (FileNotFoundError, NotADirectoryError):
        return SavedLogin()
    except (msgspec.MsgspecError, UnicodeError):
        raise NotLoggedInError(f"{path} is damaged. Remove it, and run `skyhop api login` again.") from None


def save_login(saved: SavedLogin) -> None:
    home = Home()
    home.make()
    write_atomic(home.path / "login.json", msgspec.json.encode(saved))


def _configured() -> tuple[str, dict[str, str]]:
    """The user's file and its `api_server`. Most files have none, and need not be parsed, or be valid."""
    for path in config_files.candidates("user", os.environ):
        try:
            with open(path, "rb") as file:
                text = decode_text(file.read(16 << 20), "replace")
        except OSError as error:
            if exhausted_resource(error):  # or the command would go to a local server in place of the team's
                raise
            continue
        if "api_server" not in text or not ("endpoint" in text or "service_account_token" in text):
            break
        from skyhop.spec.config import file_layer

        return path, file_layer(path).data.get("api_server", {})
    return "", {}
