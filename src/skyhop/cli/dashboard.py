"""`skyhop dashboard`."""

from __future__ import annotations

import os
import sys
import webbrowser
from urllib.parse import quote, urlsplit

import click

from skyhop.cli import flags
from skyhop.client.console import inform
from skyhop.client.login import browser_url

no_browser = flags.switch("--no-browser", help="Only print the link.")


@click.command()
@click.argument("page", required=False)
@flags.stack(no_browser, flags.config)
def dashboard(page: str | None, no_browser: bool) -> None:
    """Open the dashboard in a browser. PAGE is where it starts, such as `gpus` or `jobs/12`."""
    url = browser_url() + (f"&page={quote(page.strip('/'), errors='replace')}" if page else "")
    click.echo(url)
    if not no_browser and _has_screen() and webbrowser.open(url):
        inform("Opened it in your browser. The link logs in once.")
        return
    inform("Open that link in a browser. It logs in once, within two minutes.")
    if (place := urlsplit(url)).hostname in ("127.0.0.1", "localhost"):
        forward = f"ssh -NL {place.port}:127.0.0.1:{place.port} THIS_HOST"
        inform(f"From another machine, first run there: {forward}")


def _has_screen() -> bool:
    """Whether a graphical browser can open. Otherwise Python starts a text one, which runs no scripts."""
    return sys.platform == "darwin" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))


@click.command("dashboard")
@flags.stack(no_browser, flags.config)
def jobs_dashboard(no_browser: bool) -> None:
    """Open the dashboard in a browser, at the list of jobs."""
    click.get_current_context().invoke(dashboard, page="jobs", no_browser=no_browser)
