"""Who gets in, and what the page does when its server goes."""

import re
import threading
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml
from playwright.sync_api import expect

from skyhop.wire import listening
from tests.dashboard.chromium import row, tab, visit
from tests.dashboard.seeding import history
from tests.skyhop_cli import Skyhop
from tests.team import oidc_provider

pytestmark = pytest.mark.lab

ADMIN_TOKEN = "sky_" + "a" * 40
PREFIX = "/tools/sky"


@contextmanager
def proxy_to(port):
    """Serves that port under PREFIX, and a blank page of its own anywhere else."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, content = 404, [("Content-Type", "text/html")], b"<p>Another site</p>"
            if self.path.startswith(f"{PREFIX}/"):
                try:
                    status, headers, content = self.forward()
                except OSError:
                    status = 502
            self.send_response_only(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content)

        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            connection = HTTPConnection("127.0.0.1", port)
            connection.request(self.command, self.path.removeprefix(PREFIX), body, self.headers)
            with connection.getresponse() as reply:
                return reply.status, reply.getheaders(), reply.read()

        do_POST = do_PUT = do_DELETE = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}"
        proxy.shutdown()


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    """A team's server behind a proxy, at `team.url`."""
    sky = Skyhop(tmp_path_factory.mktemp("team"), SKYHOP_ADMIN_TOKEN=ADMIN_TOKEN)
    with history(sky.home) as past:
        past.job_with_log("of-research", [b"some output\n"], "research")
        past.job_with_log("of-evals", [b"other output\n"], "evals")
    sky.run("api", "start", "--deploy", "--host", "127.0.0.1", "--port", 0)
    with proxy_to(listening.load(sky.home).port) as address:
        sky.url = f"{address}{PREFIX}/"
        yield sky
    sky.clean_up()


def log_in(page, url, token):
    page.goto(url)
    page.get_by_label("Or give a token").fill(token)
    page.keyboard.press("Enter")


def test_a_link_logs_in_once_and_leaves_no_code_behind(browser, server):
    link = server.run("jobs", "dashboard").out.strip()
    with tab(browser) as first, tab(browser) as second:
        first.goto(link)
        expect(row(first, "sweep-300")).to_be_visible()
        assert first.url.endswith("/dashboard/#/jobs")
        second.goto(link)
        expect(second.get_by_role("alert")).to_contain_text("used already")
        first.get_by_role("button", name="Log out").click()
        expect(first.get_by_role("heading", name="Log in")).to_be_visible()


def test_another_page_in_the_same_browser_gets_nothing(page):
    ours = page.url.partition("/dashboard/")[0]
    with proxy_to(0) as other_site:
        other = page.context.new_page()
        other.goto(other_site)
        read = "url => fetch(url, {credentials: 'include'}).then((reply) => reply.text(), () => 'refused')"
        assert other.evaluate(read, f"{ours}/api/v1/clusters") == "refused"
        # This one the browser sends without asking, with the cookie, since the host is the same.
        write = "url => fetch(url, {method: 'POST', mode: 'no-cors', credentials: 'include'}).catch(() => {})"
        other.evaluate(write, f"{ours}/api/v1/logout")
        other.set_content(f"<iframe src='{ours}/dashboard/'></iframe>")
        assert other.frames[1].url.startswith("chrome-error:")
        other.close()
    visit(page, "jobs")
    expect(row(page, "sweep-300")).to_be_visible()


def test_an_admin_adds_a_user_who_sees_only_their_own_until_revoked(browser, team):
    with tab(browser) as admin, tab(browser) as user:
        log_in(admin, team.url, "sky_wrong")
        expect(admin.get_by_role("alert")).to_contain_text("token")
        log_in(admin, f"{team.url}dashboard/#/users", ADMIN_TOKEN)
        admin.get_by_role("button", name="Add a user").click()
        admin.get_by_role("dialog").get_by_label("Name").fill("research")
        admin.keyboard.press("Enter")
        row(admin, "research").get_by_role("link", name="Tokens").click()
        admin.get_by_role("button", name="New token").click()
        admin.get_by_role("dialog").get_by_label("Name").fill("<b>laptop</b>")
        admin.keyboard.press("Enter")
        token = admin.locator("dialog code").text_content()
        admin.get_by_role("button", name="Done").click()

        log_in(user, f"{team.url}dashboard#/jobs", token)
        expect(row(user, "of-")).to_have_text([re.compile("of-research")])
        row(user, "of-research").click()
        expect(user.locator(".log-text")).to_have_text("some output")
        visit(user, "jobs/2")
        expect(user.locator(".empty")).to_contain_text("belongs to another user")

        row(admin, "<b>laptop</b>").get_by_role("button", name="Revoke").click()
        admin.get_by_role("button", name="Revoke the token").click()
        expect(user.get_by_role("alert")).to_have_text("Your session has ended.")


def test_a_users_tokens_are_theirs_alone_and_so_is_a_new_one(browser, team):
    team.run("users", "add", "al", "--role", "viewer")
    team.run("users", "add", "alice", "--role", "admin")
    with tab(browser) as page:
        log_in(page, f"{team.url}dashboard/#/users", ADMIN_TOKEN)
        row(page, re.compile("^alviewer")).get_by_role("link", name="Tokens").click()
        expect(page.get_by_role("heading", name="Tokens of al", exact=True)).to_be_visible()
        expect(row(page, "first").locator("td:nth-child(3)")).to_have_text(["al"])
        page.get_by_role("button", name="New token").click()
        expect(page.get_by_role("dialog")).to_contain_text("logs in as al, with the role viewer")
        page.get_by_role("dialog").get_by_label("Name").fill("chosen")
        page.keyboard.press("Enter")
        expect(page.get_by_role("dialog", name="The new token of al")).to_contain_text("the role viewer")
        page.get_by_role("button", name="Done").click()
        made = [each["user_name"] for each in team.json("tokens", "ls", "-u") if each["name"] == "chosen"]
        assert made == ["al"]

        page.get_by_role("link", name="Everyone's").click()
        expect(page.get_by_role("heading", name="Tokens", exact=True)).to_be_visible()
        page.get_by_role("button", name="New token").click()
        expect(page.get_by_role("dialog").get_by_label("User")).to_have_value("")
        page.get_by_role("dialog").get_by_label("User").fill("Alice")
        expect(page.get_by_role("dialog")).to_contain_text("logs in as alice, with the role admin")


def test_single_sign_on_comes_back_to_the_page_that_was_asked_for(browser, team):
    with oidc_provider.running() as provider, tab(browser) as page:
        config = {"api_server": {"oidc": provider.settings, "public_url": team.url}}
        (team.home.path / "server.yaml").write_text(
            yaml.safe_dump(config | {"rbac": {"default_role": "viewer"}})
        )
        page.goto(f"{team.url}dashboard/#/jobs?q=evals")
        page.get_by_role("button", name="Continue with single sign-on").click()
        expect(row(page, "of-")).to_have_text([re.compile("of-evals")])
        expect(page.locator(".account")).to_contain_text("viewer")


def test_a_file_that_fails_to_arrive_is_asked_for_again(page):
    visit(page, "jobs")
    page.route("**/core/dom.js", lambda route: route.abort(), times=1)
    page.reload(wait_until="commit")
    expect(row(page, "sweep-300")).to_be_visible()


def test_a_page_outlives_its_server(browser, team):
    with tab(browser) as page:
        log_in(page, f"{team.url}dashboard/#/jobs", ADMIN_TOKEN)
        expect(row(page, "of-")).to_have_count(2)
        team.kill_server()
        expect(page.locator(".trouble")).to_contain_text("The server does not answer")
        expect(row(page, "of-")).to_have_count(2)
        team.run("api", "start")
        expect(page.locator(".link-state")).to_have_text("Live")
        expect(page.locator(".trouble")).to_have_count(0)
