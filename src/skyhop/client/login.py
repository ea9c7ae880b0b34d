"""Logging in to a team's server, and out of it."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from urllib.parse import parse_qs, quote, urlsplit

from msgspec.structs import replace

from skyhop.client import remote
from skyhop.client.console import inform, warn
from skyhop.client.remote import RemoteServer
from skyhop.client.transport import Transport, url
from skyhop.spec.errors import NotLoggedInError, SkyhopError
from skyhop.wire.team import Identity, LoginLink, LoginOptions, NewToken, RedeemCall, challenge_of

_BROWSER_TIMEOUT_S = 300


def api_login(
    endpoint: str | None = None,
    relogin: bool = False,
    service_account_token: str | None = None,
    no_browser: bool = False,
) -> Identity:
    """Log in to the team's server at `endpoint`, and send calls there from now on. Returns who you are.

    With no `service_account_token`, a saved token is kept unless `relogin`; otherwise it logs in by OIDC, or
    asks for a token. With `no_browser` it prints the OIDC address, and asks for the code.
    """
    server = remote.server_at(endpoint, "--endpoint") if endpoint else remote.find()
    if server is None:
        raise NotLoggedInError("Say which server: skyhop api login -e https://HOST")
    anonymous = replace(server, token=None)
    options = _without_retries(anonymous).call("GET", url("login"), reply=LoginOptions)
    if server.url.startswith("http://") and not server.is_loopback:
        warn("This is not HTTPS, so whoever sees the traffic can read your token.")
    if service_account_token is not None:
        server = replace(server, token=remote.clean_token(service_account_token))
    elif relogin or not _is_logged_in(server):
        token = _log_in_by_oidc(anonymous, no_browser=no_browser) if options.oidc else _prompt("Token")
        server = replace(server, token=remote.clean_token(token))
    identity = _without_retries(server).call("GET", url("me"), reply=Identity)
    tokens = {**remote.load_login().tokens, server.url: server.token or ""}
    remote.save_login(remote.SavedLogin(server.url, tokens))
    if (in_effect := remote.find()) and in_effect.url != server.url:
        warn(f"{in_effect.source} is set, so commands go to {in_effect.url} until you unset it.")
    elif in_effect and in_effect.token != server.token:
        warn(f"{' or '.join(remote.TOKEN_VARIABLES)} is set, and is used instead until you unset it.")
    return identity


def api_logout() -> None:
    """Forget the server and its token. A token from an OIDC login is revoked too."""
    saved, server = remote.load_login(), remote.find()
    if server is None:
        return
    if token := saved.tokens.pop(server.url, None):
        with suppress(SkyhopError):
            _without_retries(replace(server, token=token)).call("POST", url("logout"), reply=type(None))
    remote.save_login(replace(saved, endpoint=None) if saved.endpoint == server.url else saved)
    if still := remote.find():
        warn(f"Commands still go to {still.url}, because of {still.source}.")


def browser_url() -> str:
    """A link to the dashboard that logs one browser in, within two minutes."""
    transport = Transport()
    link = transport.call("POST", url("login", "link"), reply=LoginLink)
    root = transport.remote.url if transport.remote else link.endpoint
    return f"{root}/dashboard/#code={quote(link.code)}"


def _without_retries(server: RemoteServer) -> Transport:
    return Transport(start_server=False, server=server)


def _is_logged_in(server: RemoteServer) -> bool:
    with suppress(NotLoggedInError):
        return bool(server.token and _without_retries(server).call("GET", url("me"), reply=Identity))
    return False


def _prompt(what: str) -> str:
    from getpass import getpass

    with suppress(EOFError):
        if sys.stdin and (answer := getpass(f"{what}: ") if sys.stdin.isatty() else sys.stdin.readline()):
            return answer.strip()
    raise NotLoggedInError(f"No {what.lower()} was given. Pass a token with --token, or on standard input.")


def _log_in_by_oidc(server: RemoteServer, *, no_browser: bool) -> str:
    verifier = os.urandom(32).hex()
    start = server.url + url("login", "oidc", challenge=challenge_of(verifier))
    if no_browser or not (code := _code_from_browser(start)):
        inform(f"Open this in a browser, and log in:\n\n  {start}\n")
        code = _prompt("Code")
    call = RedeemCall(code, verifier)
    return _without_retries(server).call("POST", url("login", "token"), call, reply=NewToken).token


def _code_from_browser(start: str) -> str | None:
    """Logs in with a browser, which brings a code to a local port. It is no use without the verifier."""
    import queue
    import threading
    import webbrowser
    from http.server import BaseHTTPRequestHandler
    from socketserver import ThreadingTCPServer

    answers: queue.SimpleQueue[dict[str, list[str]]] = queue.SimpleQueue()

    class RedirectHandler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            query = parse_qs(urlsplit(self.path).query)
            self.send_response(200)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            self.wfile.write(b"You can close this page, and go back to the terminal.\n")
            if "code" in query or "error" in query:
                answers.put(query)

        def log_message(self, *_: object) -> None:
            pass

    # HTTPServer would look up its own name, which can take half a minute on macOS.
    with ThreadingTCPServer(("127.0.0.1", 0), RedirectHandler) as listener:
        listener.daemon_threads = True
        threading.Thread(target=listener.serve_forever, args=[0.05], daemon=True).start()
        try:
            if not webbrowser.open(f"{start}&port={listener.server_address[1]}"):
                return None
            inform("Log in with the browser that has opened. If none has, add --no-browser.")
            answer = answers.get(timeout=_BROWSER_TIMEOUT_S)
        except queue.Empty:
            raise NotLoggedInError("The browser did not come back. Try again with --no-browser.") from None
        finally:
            listener.shutdown()
    if "error" in answer:
        raise NotLoggedInError(answer["error"][0])
    return answer["code"][0]
