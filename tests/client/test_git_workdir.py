"""Git workdirs, with real git, from a folder and from an HTTPS server on loopback."""

import base64
import os
import shutil
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from skyhop.client.files.git import checkout
from skyhop.spec.errors import InvalidTaskError
from skyhop.spec.types import GitSource
from tests.trees import fill, serving, snapshot

TOKEN = "s3cret-t0ken"


def git(folder, *args):
    who = ["-c", "user.name=t", "-c", "user.email=t@example.com"]
    done = subprocess.run(["git", *who, *args], cwd=folder, check=True, capture_output=True, text=True)
    return done.stdout.strip()


def commit(origin, text):
    git(fill(origin, {"version": text}), "add", "-f", ".")
    git(origin, "commit", "-m", text)
    return git(origin, "rev-parse", "HEAD")


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in [name for name in os.environ if name.startswith(("GIT_", "XDG_"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def origin(tmp_path):
    origin = fill(tmp_path / "origin", {".gitignore": "*.log", "kept.log": ""})
    git(origin, "init", "-b", "trunk")
    commit(origin, "first")
    git(origin, "tag", "-am", "v1", "v1")
    git(origin, "branch", "feature/x")
    commit(origin, "second")
    return origin


@pytest.fixture
def fetch(tmp_path):
    def fetch(url, ref=None):
        with checkout(GitSource(str(url), ref), tmp_path / "cache", lambda _: None) as folder:
            return folder

    return fetch


@pytest.fixture
def https(origin, tmp_path, monkeypatch):
    """Serves the origin to whoever has the token."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            login = base64.b64decode(self.headers.get("Authorization", "")[6:]).decode()
            if TOKEN not in login.split(":"):
                self.wfile.write(b"HTTP/1.0 401 No\r\nWWW-Authenticate: Basic\r\nContent-Length: 0\r\n\r\n")
                return
            path, _, query = self.path.partition("?")
            env = os.environ | {"GIT_PROJECT_ROOT": str(tmp_path), "GIT_HTTP_EXPORT_ALL": "1"}
            env |= {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": self.command}
            env |= {"CONTENT_TYPE": self.headers.get("Content-Type", "")}
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = subprocess.run(["git", "http-backend"], env=env, input=body, capture_output=True).stdout
            head, _, body = reply.partition(b"\r\n\r\n")
            self.wfile.write(
                b"HTTP/1.0 200 OK\r\n%s\r\nContent-Length: %d\r\n\r\n%s" % (head, len(body), body)
            )

        do_POST = do_GET

    request = "openssl req -x509 -newkey ed25519 -nodes -keyout key -out cert -subj /CN=test"
    request += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(request.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    monkeypatch.setenv("GIT_SSL_CAINFO", str(tmp_path / "cert"))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}/origin"
        server.shutdown()


@pytest.mark.parametrize(
    ("url", "ref"),
    [
        ("--upload-pack=x", None),
        ("ext::sh -c x", None),
        ("fd::3", None),
        ("ssh://-oProxyCommand=x/y", None),
        ("ssh://-oProxyCommand=x@localhost/y", None),
        ("localhost:-x", None),
        (f"ftp://me:{TOKEN}@localhost/x", None),
        ("https://localhost/x\ny", None),
        ("/repo", "--upload-pack=x"),
        ("/repo", "a:b"),
        ("/repo", "a\0"),
    ],
)
def test_an_address_or_ref_that_git_could_misread_is_refused(fetch, monkeypatch, url, ref):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InvalidTaskError, match=r"^workdir\.(url|ref)") as caught:
        fetch(url, ref)
    assert TOKEN not in str(caught.value)


def test_without_git(fetch, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InvalidTaskError, match="needs git on this machine"):
        fetch("/repo")


def add_submodule(parent, path, url, target):
    """Without a clone, so that the address can be anything."""
    git(parent, "config", "-f", ".gitmodules", f"submodule.{path}.path", path)
    git(parent, "config", "-f", ".gitmodules", f"submodule.{path}.url", url)
    git(parent, "update-index", "--add", "--cacheinfo", f"160000,{git(target, 'rev-parse', 'HEAD')},{path}")
    git(parent, "add", ".gitmodules")
    git(parent, "commit", "-m", path)


@pytest.mark.lab
class TestSubmodules:
    @pytest.fixture
    def library(self, tmp_path):
        for name in ("inner", "library"):
            git(fill(tmp_path / name, {"run.sh": name}), "init", "-b", "trunk")
            (tmp_path / name / "run.sh").chmod(0o755)
            commit(tmp_path / name, "pinned")
        add_submodule(tmp_path / "library", "deep/in ner", "../inner", tmp_path / "inner")
        commit(tmp_path / "inner", "later")
        return tmp_path / "library"

    def warnings(self, url, tmp_path):
        notices = []
        with checkout(GitSource(str(url), None), tmp_path / "cache", notices.append) as folder:
            return folder, [notice for notice in notices if notice.startswith("Warning")]

    def test_nested_ones_arrive_at_their_commits_and_go_with_the_next(self, origin, library, fetch):
        add_submodule(origin, "lib", "../library", library)
        folder = fetch(origin)
        assert (folder / "lib/deep/in ner/version").read_text() == "pinned"
        assert os.access(folder / "lib/deep/in ner/run.sh", os.X_OK)
        assert git(folder, "status", "--porcelain") == ""
        git(origin, "rm", "--cached", "lib")
        git(origin, "commit", "-m", "without")
        assert not (fetch(origin) / "lib").exists()

    @pytest.mark.parametrize("in_address", [False, True])
    def test_a_private_one_gets_the_same_credentials(
        self, origin, library, https, fetch, monkeypatch, in_address
    ):
        add_submodule(origin, "lib", f"https://{https.replace('origin', 'library')}", library)
        monkeypatch.setenv("GIT_TOKEN", "" if in_address else TOKEN)
        folder = fetch(f"https://me:{TOKEN}@{https}" if in_address else f"https://{https}")
        assert (folder / "lib/deep/in ner/version").read_text() == "pinned"
        assert TOKEN not in str(snapshot(folder))

    def test_another_server_gets_no_token(self, origin, library, https, tmp_path, monkeypatch):
        add_submodule(origin, "lib", f"https://{https.replace('origin', 'library')}", library)
        monkeypatch.setenv("GIT_TOKEN", TOKEN)
        folder, [warning] = self.warnings(origin, tmp_path)
        assert "the submodule lib is left empty" in warning
        assert list((folder / "lib").iterdir()) == []

    @pytest.mark.parametrize("url", ["{library}", "file://{library}", "ext::true", "-u", "../../../../x"])
    def test_a_remote_repository_cannot_name_this_machine(
        self, origin, library, https, tmp_path, monkeypatch, url
    ):
        add_submodule(origin, "lib", url.format(library=library), library)
        monkeypatch.setenv("GIT_TOKEN", TOKEN)
        for _ in range(2):
            folder, [warning] = self.warnings(f"https://{https}", tmp_path)
            assert "the submodule lib is left empty. Its address" in warning
            assert list((folder / "lib").iterdir()) == []

    def test_a_local_workdir_warns_of_what_is_not_checked_out(self, origin, library, tmp_path):
        add_submodule(origin, "lib", "../library", library)
        pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
        fill(origin, {"lib": None, ".gitattributes": "*.bin filter=lfs", "model.bin": pointer, "old": ""})
        os.utime(origin / "old", (0, -5))
        with serving(tmp_path) as server:
            server.upload(origin)
        for notice, words in zip(
            server.notices, ("origin/lib is empty", "origin/model.bin", "origin/old"), strict=True
        ):
            assert words in notice


@pytest.mark.lab
class TestWithGit:
    @pytest.mark.parametrize(
        ("ref", "version", "branch"),
        [(None, "second", "trunk"), ("feature/x", "first", "feature/x"), ("v1", "first", "")],
    )
    def test_names_are_fetched_shallow(self, fetch, origin, ref, version, branch):
        folder = fetch(origin, ref)
        assert (folder / "version").read_text() == version
        assert git(folder, "branch", "--show-current") == branch
        assert git(folder, "rev-list", "--count", "HEAD") == "1"
        assert git(folder, "status", "--porcelain") == ""

    @pytest.mark.parametrize("digits", [8, 40])
    def test_a_commit_is_fetched_once(self, fetch, origin, digits):
        ref = git(origin, "rev-parse", "HEAD~")[:digits]
        fetch(origin, ref)
        shutil.rmtree(origin)
        assert (fetch(origin, ref) / "version").read_text() == "first"

    def test_a_branch_is_followed_even_backwards(self, fetch, origin):
        fetch(origin)
        commit(origin, "third")
        assert (fetch(origin) / "version").read_text() == "third"
        git(origin, "reset", "--hard", "v1")
        assert (fetch(origin) / "version").read_text() == "first"

    def test_an_interrupted_update_starts_again(self, fetch, origin):
        folder = fetch(origin)
        folder.with_suffix(".state").write_text("")
        fill(folder, {".git/index.lock": "", "version": "half"})
        assert (fetch(origin) / "version").read_text() == "second"

    @pytest.mark.parametrize("ref", ["nope", "abcdef12", "a" * 40])
    def test_a_ref_that_is_not_there(self, fetch, origin, ref):
        with pytest.raises(InvalidTaskError, match="has no branch, tag or commit"):
            fetch(origin, ref)

    def test_clients_together_upload_one_tree_with_its_git_folder(self, origin, tmp_path, monkeypatch):
        monkeypatch.setenv("GIT_DIR", str(tmp_path / "elsewhere"))
        source = GitSource(f"file://{origin}")
        with serving(tmp_path) as server, ThreadPoolExecutor(5) as pool:
            assert len(set(pool.map(server.upload, [source] * 5))) == 1
            assert server.paths(source) >= {"version", "kept.log", ".git/HEAD"}
            assert len(server.notices) == 1

    @pytest.mark.parametrize("login", ["", f"me:{TOKEN}@", f"{TOKEN}@"])
    def test_the_token_is_used_and_left_nowhere(self, fetch, https, tmp_path, monkeypatch, login):
        fill(tmp_path, {".gitconfig": "" if login == f"{TOKEN}@" else "[credential]\nhelper = store\n"})
        monkeypatch.setenv("GIT_TOKEN", "" if login else TOKEN)
        monkeypatch.setenv("GIT_TRACE", str(tmp_path / "every-argv"))
        assert (fetch(f"https://{login}{https}") / "version").read_text() == "second"
        assert "git-remote-https" in (tmp_path / "every-argv").read_text()
        assert TOKEN not in repr(snapshot(tmp_path))

    @pytest.mark.parametrize("token", ["", "wrong-token"])
    def test_a_missing_or_wrong_token(self, fetch, https, monkeypatch, token):
        monkeypatch.setenv("GIT_TOKEN", token)
        with pytest.raises(
            InvalidTaskError, match="that GIT_TOKEN gives" if token else "set GIT_TOKEN"
        ) as caught:
            fetch(f"https://{https}")
        assert "wrong-token" not in str(caught.value)

    def test_a_token_that_plain_http_did_not_get_is_not_asked_for(self, fetch, https, monkeypatch):
        monkeypatch.setenv("GIT_TOKEN", TOKEN)
        with pytest.raises(InvalidTaskError, match="GIT_TOKEN is not used"):
            fetch(f"http://{https}")

    def test_what_ssh_says_has_plain_line_ends(self, fetch, monkeypatch):
        monkeypatch.setenv("GIT_SSH_COMMAND", "printf 'Host key verification failed.\\r\\n' >&2; false")
        with pytest.raises(InvalidTaskError, match=r"verification failed\.\n"):
            fetch("git@127.0.0.1:repo.git")

    def test_the_ssh_key_reaches_ssh(self, fetch, origin, tmp_path, monkeypatch):
        ssh = '#!/bin/sh\n[ "$1" = -i ] && [ "$(cat "$2")" = key ] || exit 255\n'
        ssh += 'for last; do :; done\nexec sh -c "$last"\n'
        (fill(tmp_path, {"bin/ssh": ssh, "it's $(my) key": "key"}) / "bin/ssh").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
        monkeypatch.setenv("GIT_SSH_KEY_PATH", "~/it's $(my) key")
        assert (fetch(f"git@localhost:{origin}") / "version").read_text() == "second"
        monkeypatch.setenv("GIT_SSH_KEY_PATH", "~/no-key")
        with pytest.raises(InvalidTaskError, match="GIT_SSH_KEY_PATH does not name a file"):
            fetch(f"git@localhost:{origin}")
