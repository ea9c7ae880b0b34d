"""What AWS and RunPod can tell from files and variables alone."""

import hashlib
import http.server
import json
import subprocess
import sys
import threading

import pytest

from skyhop.credentials import aws
from skyhop.providers.aws.ec2 import to_error
from skyhop.providers.base import LoginExpired
from skyhop.providers.logins import problem_of
from skyhop.providers.runpod.api import read_key
from skyhop.providers.vm import Mark, Throttled
from skyhop.spec.errors import AccessDenied, InvalidRequest, NoCapacity, QuotaExceeded, Unreachable
from skyhop.wire.variables import backend_env

_CHECK = """
import asyncio, pathlib, sys
from skyhop.placement.plan import Access
from skyhop.providers import registry
from skyhop.providers.base import Host

def refuse(event, _):
    assert event not in ("socket.connect", "socket.getaddrinfo", "subprocess.Popen"), event

async def main():
    sys.addaudithook(refuse)
    access = Access({"HOME": sys.argv[1], "AWS_EC2_METADATA_DISABLED": "true"})
    for name in ("aws", "runpod"):
        provider = registry.installed()[name](Host("0", pathlib.Path(sys.argv[1], name), print))
        result = await provider.check(access)
        print(result.status, result.is_proven, result.findings[0].problem)
    provider.sdk = ("not_installed.anywhere",)
    print((await provider.check(access)).findings[0].fix.partition(" and")[0])

asyncio.run(main())
print({"botocore", "asyncssh", "aiohttp", "cryptography"} & sys.modules.keys())
"""


def test_without_credentials_nothing_is_imported_asked_or_written(tmp_path):
    done = subprocess.run([sys.executable, "-c", _CHECK, tmp_path], capture_output=True, text=True)
    assert done.stdout.splitlines() == [
        "disabled False No credentials are set up.",
        "disabled False No API key is set up.",
        "In skyhop's folder, run `pip install '.[runpod]'`",
        "set()",
    ], done.stderr
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("file", "text", "env", "problem"),
    [
        ("credentials", "[default]\r\nAWS_ACCESS_KEY_ID = a\r\n", {}, None),
        ("config", "[profile work]\nsso_session = s\n", {"AWS_PROFILE": "work"}, None),
        ("config", "[default]\nregion = eu-west-1\n", {}, "No credentials"),
        ("config", "[default]\nregion = eu-west-1\n", {"AWS_EC2_METADATA_DISABLED": "false"}, None),
        ("credentials", "[default]\naws_access_key_id = a\n", {"AWS_PROFILE": "work"}, "The profile work"),
        ("credentials", "[default]\nhunter2\n", {}, "credentials:2"),
    ],
)
def test_aws_knows_whether_it_has_credentials(tmp_path, file, text, env, problem):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws" / file).write_text(text, newline="")
    finding = problem_of(
        lambda: aws.require_login({"HOME": str(tmp_path), "AWS_EC2_METADATA_DISABLED": "true"} | env)
    )
    assert finding is None if problem is None else problem in finding.problem
    assert "hunter2" not in str(finding)


class _TokenService(http.server.BaseHTTPRequestHandler):
    """SSO's portal and STS. The key that each gives names what it was asked with."""

    def do_GET(self):
        keys = {"accessKeyId": f"sso-{self.headers['x-amz-sso_bearer_token']}", "secretAccessKey": "s"}
        self.answer(json.dumps({"roleCredentials": keys | {"sessionToken": "t", "expiration": 4 * 10**12}}))

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        key = self.headers["authorization"].split("Credential=")[1].partition("/")[0]
        self.answer(
            f"<R><AssumeRoleResult><Credentials><AccessKeyId>role-{key}</AccessKeyId>"
            "<SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>"
            "<Expiration>2096-01-01T00:00:00Z</Expiration></Credentials></AssumeRoleResult></R>"
        )

    def answer(self, text):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + text.encode())


def test_a_role_over_an_sso_login_uses_nothing_of_the_servers(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "servers")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "servers")
    (cache := tmp_path / ".aws/sso/cache").mkdir(parents=True)
    (tmp_path / ".aws/config").write_text(
        "\ufeff[sso-session firm]\nsso_start_url = https://sso.invalid\nsso_region = us-east-1\n"
        "[profile sso]\nsso_session = firm\nsso_account_id = 1\nsso_role_name = r\n"
        "[profile role]\nrole_arn = arn:aws:iam::123456789012:role/r\nsource_profile = sso\n"
        "region = us-east-1\n"
    )
    with http.server.HTTPServer(("127.0.0.1", 0), _TokenService) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        env = {"HOME": str(tmp_path), "AWS_EC2_METADATA_DISABLED": "true", "AWS_PROFILE": "role"}
        env["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.server_port}"
        with pytest.raises(LoginExpired, match="aws sso login"):
            aws.resolve_keys(env)
        token = {"accessToken": "mine", "expiresAt": "2096-01-01T00:00:00Z"}
        (cache / f"{hashlib.sha1(b'firm').hexdigest()}.json").write_text(json.dumps(token))
        keys = aws.resolve_keys(env)
        assert keys["access_key"] == "role-sso-mine" and keys["expiry_time"].startswith("2096")
        assert aws.bucket_login(env, "sso", with_keys=True).keys["access_key_id"] == "sso-mine"
        server.shutdown()


def test_machines_use_the_profile_that_buckets_use(tmp_path):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text(
        "[default]\nregion=a\n[profile old]\nregion=b\n[profile new]\nregion=c"
    )
    env = {"HOME": str(tmp_path), "AWS_DEFAULT_PROFILE": "old"}
    assert aws.default_region(backend_env(env)) == "b"
    assert aws.default_region(backend_env(env | {"AWS_PROFILE": "new"})) == "c"


@pytest.mark.parametrize(
    "text",
    ['[default]\napi_key = "rpa_1"\n', '\ufeff[default]\r\napi_key = " rpa_1 "\r\n', 'apiKey = "rpa_1"'],
)
def test_runpods_key_is_read_as_either_of_its_tools_writes_it(tmp_path, text):
    (tmp_path / ".runpod").mkdir()
    (tmp_path / ".runpod/config.toml").write_text(text, newline="")
    assert read_key({"HOME": str(tmp_path)}) == "rpa_1"
    assert read_key({"HOME": str(tmp_path), "RUNPOD_API_KEY": "rpa_2"}) == "rpa_2"
    (tmp_path / ".runpod/config.toml").write_text("api_key = hunter2")
    with pytest.raises(
        AccessDenied, match=r"config\.toml is not valid TOML \(at line 1, column \d+\)\. Make"
    ):
        read_key({"HOME": str(tmp_path)})


@pytest.mark.parametrize(
    ("code", "status", "kind", "scope"),
    [
        ("InsufficientInstanceCapacity", 500, NoCapacity, "zone"),
        ("Unsupported", 400, NoCapacity, "zone"),
        ("MaxSpotInstanceCountExceeded", 400, QuotaExceeded, "region"),
        ("RequestLimitExceeded", 503, Throttled, "region"),
        ("UnauthorizedOperation", 403, AccessDenied, "region"),
        ("InvalidClientTokenId", 403, AccessDenied, "provider"),
        ("RequestExpired", 400, LoginExpired, "provider"),
        ("Unavailable", 503, Unreachable, "region"),
        ("InvalidParameterValue", 400, InvalidRequest, "region"),
    ],
)
def test_an_error_of_ec2_rules_out_its_scope(code, status, kind, scope):
    error = to_error(
        code, "No. Encoded authorization failure message: xyz", status, "RunInstances", "us-east-1"
    )
    assert (type(error), error.scope) == (kind, scope) and "xyz" not in str(error)


def test_a_mark_is_read_back_and_other_text_is_not():
    for mark in (Mark("a" * 16), Mark("a" * 16, "0" * 16, 12), Mark("a" * 16, "b" * 16, 10**6, 999)):
        assert Mark.parse(str(mark)) == mark and len(str(mark)) <= 63
    assert [Mark.parse(text) for text in (None, "", "skyhop-a", "my-skyhop-a-b-1", "skyhop-a-b-x")] == [
        None
    ] * 5
