"""Which files an upload leaves out."""

import os
import random
import subprocess
from pathlib import Path

import pytest

from skyhop.client.files.patterns import Patterns
from tests.trees import fill, serving


@pytest.fixture
def server(tmp_path):
    with serving(tmp_path) as server:
        yield server


@pytest.fixture
def top(tmp_path):
    return tmp_path / "top"


def kept(server, source):
    return {
        path
        for path in server.paths(source)
        if ".git" not in path.split("/") and (not (source / path).is_dir() or (source / path).is_symlink())
    }


def git(top, *args):
    env = {"PATH": os.environ["PATH"], "HOME": str(top.parent), "GIT_CONFIG_NOSYSTEM": "1"}
    who = ["-c", "user.name=t", "-c", "user.email=t@example.com"]
    return subprocess.run(["git", *who, *args], cwd=top, env=env, check=True, capture_output=True).stdout


def kept_by_git(top):
    listed = git(top, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    return set(os.fsdecode(listed).split("\0")[:-1])


@pytest.mark.parametrize(
    ("lines", "path", "ignored"),
    [
        ("*.log", "a/b.log", True),
        ("*.log\n!b.log", "a/b.log", False),
        ("!b.log\n*.log", "a/b.log", True),
        ("/b", "a/b", None),
        ("a/*", "a/b/c", None),
        ("a/**/c", "a/c", True),
        ("a/**/c", "a/x/y/c", True),
        ("a/**", "a", None),
        ("**/b/c", "a/b/c", True),
        ("b/", "b", None),
        ("#b", "#b", None),
        ("\\#b", "#b", True),
        ("b  ", "b", True),
        ("b\\ ", "b ", True),
        ("[[:digit:]a-c]x", "7x", True),
        ("[!a]", "a", None),
        ("[a", "[a", None),
        ("a?b", "a\nb", True),
        ("*a" * 40 + "b", "a" * 200, None),
        ("**/a/" * 40 + "b", "a/" * 200 + "c", None),
    ],
)
def test_patterns(lines, path, ignored):
    name = path.rpartition("/")[2]
    assert Patterns(lines.encode()).ignores(path.encode(), name.encode(), False) is ignored


@pytest.mark.parametrize("name", [".gitignore", ".skyignore"])
@pytest.mark.parametrize(
    "data",
    [
        *("é.log\r\nout/\r\n".encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
        "\ufeffé.log\nout/".encode("utf-16-be"),
        "é.log\nout/\n".encode("utf-16") + b"x",
        "é.log\n".encode() + "out/\r\n".encode("utf-16-le"),
    ],
)
def test_ignore_files_as_editors_save_them(server, top, name, data):
    assert server.paths(fill(top, {name: data, "é.log": "", "out/x": "", "a": ""})) == {name, "a"}


def test_a_name_that_is_not_utf_8_matches_its_line():
    patterns = Patterns(b"caf\xe9.log\n")
    names = (b"caf\xe9.log", b"caf\xe8.log", b"cafe.log")
    assert [patterns.ignores(name, name, False) for name in names] == [True, None, None]


def test_utf_16_with_an_odd_byte_is_still_read():
    assert Patterns("*.log\n".encode("utf-16") + b"\n").ignores(b"a.log", b"a.log", False)


def test_skyignore_replaces_gitignore(server, top):
    rules = "  *.bin\n!keep.bin\n./data\n.git\n"
    fill(top, {".skyignore": rules, ".gitignore": "a", ".git/HEAD": "", "sub/.gitignore": "*"})
    fill(top, dict.fromkeys(["a", "x.bin", "keep.bin", "data/x", "sub/data", "sub/y.bin"], ""))
    assert server.paths(top) == {
        ".skyignore",
        ".gitignore",
        "a",
        "keep.bin",
        "sub",
        "sub/.gitignore",
        "sub/data",
    }


def test_rules_do_not_reach_into_the_git_folder(server, top):
    fill(top, {".gitignore": "logs/", ".git/HEAD": "", ".git/logs/HEAD": "", "logs/x": ""})
    assert server.paths(top) == {".gitignore", ".git", ".git/HEAD", ".git/logs", ".git/logs/HEAD"}


def test_an_ignored_folder_is_not_walked(server, top, monkeypatch):
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(path) or listdir(path))
    server.upload(fill(top, {".gitignore": "venv/", "venv/lib/x": "", "src/x": ""}))
    assert {Path(os.fsdecode(path)).name for path in listed} == {"top", "src"}


def test_parent_rules_apply_only_inside_a_repository(server, top):
    fill(top, {".gitignore": "*.log\n/app/out", "app/a": "", "app/b.log": "", "app/out": "", "app/c.tmp": ""})
    assert server.paths(top / "app") == {"a", "b.log", "out", "c.tmp"}
    fill(top, {".git/HEAD": "", ".git/info/exclude": "*.tmp"})
    assert server.paths(top / "app") == {"a"}


@pytest.mark.parametrize("rule", ["data/", "data/*", "*", "*.csv"])
def test_a_source_that_the_repository_ignores_is_uploaded(server, top, rule):
    fill(top, {".git/HEAD": "", ".gitignore": rule, "data/x.csv": "1"})
    assert server.paths(top / "data") == {"x.csv"}
    assert server.paths(top / "data/x.csv") == {""}


@pytest.mark.lab
@pytest.mark.parametrize(
    ("init", "then"),
    [
        ([], ["status"]),
        (["--object-format=sha256"], ["status"]),
        ([], ["update-index", "--index-version=4"]),
        ([], ["update-index", "--skip-worktree", "a.log"]),
        ([], ["update-index", "--split-index"]),
    ],
)
def test_tracked_files_are_kept_although_a_rule_matches(server, top, init, then):
    tracked = ["a.log", "out/deep/" + "x" * 200, "out/z"]
    fill(
        top, {".gitignore": "*.log\nout/", **dict.fromkeys([*tracked, "b.log", "out/deep/y", "out/o/p"], "")}
    )
    git(top, "init", *init)
    git(top, "add", "-f", *tracked)
    git(top, *then)
    assert kept(server, top) == kept_by_git(top) == {".gitignore", *tracked}


@pytest.mark.lab
def test_worktrees_and_inner_repositories(server, top):
    git(fill(top, {".gitignore": "*.log", "a.log": ""}), "init")
    git(top, "add", "-f", ".")
    git(top, "commit", "-m", "x")
    git(top, "worktree", "add", "../other")
    fill(top, {".git/info/exclude": "*.tmp"})
    other = fill(top.parent / "other", {"b.log": "", "c.tmp": "", "inner/d.log": ""})
    git(other / "inner", "init")
    assert kept(server, other) == {".gitignore", "a.log", "inner/d.log"}


NAMES = ["a", "b", "ab", "a.c", "1", "é", "a b", "!a", "[a]", "-"]
WORDS = [
    *NAMES,
    "*",
    "*",
    "**",
    "**",
    "?",
    "a*",
    "*b",
    "*.c",
    "*a*",
    "??",
    "**a",
    "\\!a",
    "\\[a]",
    "a\\ b",
    "a\\",
]
WORDS += ["[ab]", "[!a]", "[^a]*", "[a-c]", "[c-a]", "[]a]", "[a-]", "[[:alpha:]]", "[[:no:]]", "[", "[\\]a]"]


def random_rules(chance):
    def line():
        words = "/".join(chance.choices(WORDS, k=chance.choice([1, 1, 2, 2, 3])))
        return (
            chance.choice(["", "", "", "!", "!", "/", "!/"]) + words + chance.choice(["", "", "", "/", " "])
        )

    return "\n".join(line() for _ in range(chance.randrange(7)))


@pytest.mark.lab
@pytest.mark.parametrize("seed", range(10))
def test_random_rules_agree_with_git(server, top, seed):
    chance = random.Random(seed)
    folders = {"/".join(chance.choices(NAMES, k=chance.randrange(1, 4))) for _ in range(15)}
    fill(top, dict.fromkeys(folders))
    paths = [f"{folder}/{name}" for folder in [".", *sorted(folders)] for name in NAMES]
    paths = [path for path in paths if not (top / path).exists()]
    fill(top, {path: Path(".") if chance.random() < 0.1 else "" for path in paths})
    git(top, "init")
    git(top, "--literal-pathspecs", "add", "--", *chance.sample(paths, 5))
    places = [
        ".gitignore",
        ".git/info/exclude",
        *(f"{f}/.gitignore" for f in chance.sample(sorted(folders), 4)),
    ]
    for _ in range(20):
        rules = {place: random_rules(chance) for place in places}
        assert kept(server, fill(top, rules)) == kept_by_git(top), rules
