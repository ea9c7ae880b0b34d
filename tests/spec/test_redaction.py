"""What is hidden from someone who may not own it, and what stays readable."""

import io
import logging

import pytest
import yaml

from skyhop.server import logformat
from skyhop.spec.errors import SkyhopError
from skyhop.spec.redaction import hide_credentials, hide_in_command, hide_in_message, hide_in_script
from skyhop.spec.task import parse_dag
from skyhop.spec.task_display import redact_documents, to_yaml_text, without_secrets
from skyhop.wire.requests import Caller, Failure

IN_ANY_TEXT = [
    "git clone https://bot:hush@host/repo",
    "https://hush@github.com/a/b",
    "postgresql://app:hu/sh@hush@db:5432/app?password=hush",
    "redis://:hush@cache,socks5://me:hush@proxy",
    "https://b.s3.amazonaws.com/k?X-Amz-Credential=hush&X-Amz-Signature=hush",
    "https://a.blob.core.windows.net/c?sv=1&sig=hush",
    "https://hooks.slack.com/services/T0/B0/hush",
    "https://discord.com/api/webhooks/1/hush",
    "curl -H 'Authorization: Bearer hush' host",
    '{"authorization": "Basic hush"}',
    "Authorization: ApiKey hush",
    *(f"use {prefix}{'hush' * 8}" for prefix in ("hf_", "ghp_", "github_pat_", "glpat-", "sk-ant-", "xoxb-")),
    "eyJhushhushhush.hushhushhush.hush",
    "-----BEGIN OPENSSH PRIVATE KEY-----\nhush\n-----END OPENSSH PRIVATE KEY-----",
    "-----BEGIN PRIVATE KEY-----\nhush",
]
IN_SCRIPTS = [
    "export HF_TOKEN_RO=hush; train",
    'OPENAI_API_KEY_2=\'hush hush\' A=1 dbPassword="hush \\" hush" python x.py',
    "X=1;PGPASSWORD=hush psql",
    'bash -c "export TOKEN=\\"hush\\""',
    "train --token hush --api-key=hush --hf_token \\\n  hush",
    "train --use-auth --password hush",
    "train wandb.api_key=hush",
    "curl -H 'X-Api-Key: hush' -d '{\"password\": \"hush\"}'",
    "curl -sS -u me:hush host",
    "os.environ['HF_TOKEN'] = 'hush'",
    "docker login -u me -p hush registry",
    "echo hush | docker login -u me --password-stdin",
    "sshpass -p hush ssh host; mysql -u root -phush",
    "wandb login hush",
    "aws configure set aws_secret_access_key hush",
    "echo 'machine host login me password hush' >~/.netrc",
    "echo ${HF_TOKEN:-hush}",
    "./connect hush7Gq2LmX9vB4tRk1ZpW8s",
    "./connect sk-hush-hush-hush-hush-hush",
    ": ${API_KEY:=hush}; API_KEYS=(hush hush) PASSWORD=a\\ hush",
    'curl -d "{\\"password\\": \\"hush\\"}" host',
    "export http_proxy=me:hush@proxy:3128 ACCESSKEYID=hush SLACK_HOOK=hush OSS_SK=hush",
    "echo hush > ~/.cache/huggingface/token; echo 'root:hush' | chpasswd",
    "git config --global github.token hush; ngrok config add-authtoken hush; setenv HF_TOKEN hush",
    "login('hush'); os.environ.setdefault('API_KEY', 'hush'); token: str = 'hush'",
]
HARMLESS = [
    "train --max-tokens 512 --tokenizer gpt2 --model meta-llama/Llama-3.1-8B-Instruct",
    'export HF_TOKEN=$HF_TOKEN KEY="${KEY}" TOKEN=$(cat file) MAX_TOKENS=4096; : ${TOKEN:?} ${KEY:-}',
    'curl -H "Authorization: Bearer $TOKEN" http://host:8000/v1?model=a@b',
    "git clone ssh://git@host/repo && git checkout 3f786850e387550fdab836ed7e6dc881de23001b",
    "from transformers import Qwen2ForSequenceClassification",
    "docker pull ubuntu:22.04@sha256:3f786850e387550fdab836ed7e6dc881; rsync -a me@host:/data .",
    'echo "$HF_TOKEN" > token; git config user.name me; : ${KEY:=}',
    "skyhop launch --config a.yaml --secret HF_TOKEN task.yaml; ssh -F ~/.ssh/config -i my_key me@host",
    "mkdir -p out && pip install tokenizers==0.19 http://[::1]:80/a@1",
    "skyhop launch --secret HF_TOKEN --secret A=<redacted> task.yaml",
]


@pytest.mark.parametrize("text", IN_ANY_TEXT)
def test_a_message_or_an_error_shows_no_credential(text):
    for shown in (hide_in_message(text), str(SkyhopError(text)), Failure.of(OSError(text)).message):
        assert "hush" not in shown


@pytest.mark.parametrize("text", IN_ANY_TEXT + IN_SCRIPTS)
def test_a_script_shows_no_credential(text):
    assert "hush" not in (shown := hide_in_script(text))
    assert hide_in_script(shown) == shown
    assert Caller(command=text).command_to_show() == shown


@pytest.mark.parametrize("text", HARMLESS)
def test_what_holds_no_secret_stays(text):
    assert hide_in_script(text) == text


@pytest.mark.parametrize(
    "message",
    [
        "Cluster sk-learn-baseline-second-try does not exist.",
        "Cannot read s3://xai-experiments-of-december-2026/webhooks/events.csv",
        "Cannot pull docker://ubuntu:22.04@sha256:3f786850e387550fdab836ed7e6dc881",
        "Bearer authentication failed.",
    ],
)
def test_an_ordinary_error_still_names_what_it_is_about(message):
    assert str(SkyhopError(message)) == message


@pytest.mark.parametrize("key", ["0123456789abcdef" * 2, "3f2a9c1e-7b4d-4e8a-9c21-5d6e7f8a9b0c"])
def test_a_key_of_hex_digits_is_hidden_under_any_name_and_in_a_hook(key):
    task = {"envs": {"WANDB": key}}, {"config": {"hooks": [{"run": f"curl host/{key}"}]}}
    assert not any(key in to_yaml_text(without_secrets(parse_dag([each]).dag)) for each in task)


@pytest.mark.parametrize("form", ["text", "json"])
def test_the_servers_log_shows_no_credential(form, monkeypatch):
    monkeypatch.setenv("SKYHOP_LOG_FORMAT", form)
    monkeypatch.setattr(logformat, "calls", logging.Logger("calls"))
    log, written = logging.Logger("test"), io.StringIO()
    log.addHandler(logging.StreamHandler(written))
    logformat.apply(log.handlers)
    log.error("Cannot reach %s", "http://me:hush@proxy", exc_info=OSError("postgresql://app:hush@db"))
    assert written.getvalue().count("<redacted>@") == 2 and "hush" not in written.getvalue()


def test_only_the_secret_goes():
    script = (
        "export TOKEN=hush; git clone https://bot:hush@host/repo?ref=a&sig=hush&b=1 && train --key 'a b' -v"
    )
    assert hide_in_script(script) == (
        "export TOKEN=<redacted>; git clone https://<redacted>@host/repo?ref=a&sig=<redacted>&b=1 "
        "&& train --key <redacted> -v"
    )


def test_a_command_keeps_the_names_of_its_variables():
    words = ["skyhop", "exec", "--env", "A=b c", "--secret=B=c", "--secret", "C", "x", "--password", "a b"]
    assert hide_in_command(words) == (
        "skyhop exec --env A=<redacted> --secret=B=<redacted> --secret C x --password <redacted>"
    )


def test_settings_keep_what_only_names_a_secret():
    plain = {
        "tolerations": [{"key": "gpu"}],
        "secretName": "tls",
        "ssh_key_path": "~/k",
        "credentials": "auto",
    }
    assert hide_credentials(plain) == plain
    env = [{"name": "SLACK_WEBHOOK", "value": "hush"}]
    secret = {
        "env": env,
        "args": ["--token", "hush"],
        "headers": {"Cookie": "hush"},
        "proxy": "socks5://a:hush@b",
    }
    assert "hush" not in str(hide_credentials(secret))


NAMES = [
    "HF_TOKEN_RO",
    "OPENAI_API_KEY_2",
    "SLACK_WEBHOOK",
    "KEY2",
    "HFTOKEN",
    "HF_TOKENS",
    "SENTRY_DSN",
    "db_pw",
]
TASK = {
    "envs": {name: f"hush {number}" for number, name in enumerate(NAMES)} | {"LR": "0.1", "X": "--key hush"},
    "setup": "login 'hush 0' hush%201",
    "run": "git clone https://bot:hush@host/repo",
    "config": {"hooks": [{"run": "notify --token hush", "events": ["down"]}]},
}


def test_a_task_file_is_hidden_when_stored_and_when_an_earlier_release_stored_it():
    for documents in (without_secrets(parse_dag([TASK]).dag), redact_documents([TASK])):
        assert "hush" not in to_yaml_text(documents)
        assert yaml.safe_load(to_yaml_text(documents))["envs"]["LR"] == "0.1"
        assert redact_documents(documents) == documents


def test_one_steps_secret_is_hidden_in_the_others():
    steps = [{"name": "both"}, {"name": "a", "secrets": {"A": "hush"}}, {"name": "b", "run": "use hush"}]
    assert "hush" not in to_yaml_text(without_secrets(parse_dag(steps).dag))


@pytest.mark.parametrize(
    "piece",
    [
        *("a", "A1", " ", "://", "://a:", "@", 'key="', "key='a", 'key=\\"', "--key "),
        *("eyJ-", "login ", "curl -u ", "echo ", "?a", "-----BEGIN PRIVATE KEY-----"),
        *("config ", "a:", "a:b", "key=(", "sk-", "echo a>"),
    ],
)
def test_repetitive_input_does_not_hang(piece):
    """In quadratic time this would outlast the test's limit."""
    text = piece * (300_000 // len(piece))
    assert hide_in_script(f"token=hush\n{text}").startswith("token=<redacted>\n")
