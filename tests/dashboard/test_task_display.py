"""The task file that a job's page shows."""

import yaml

from skyhop.spec.task import parse_dag
from skyhop.spec.task_display import to_yaml_text, without_secrets


def shown(*documents):
    return to_yaml_text(without_secrets(parse_dag(list(documents)).dag))


def test_no_secret_is_left_wherever_it_was_written():
    text = shown(
        {
            "secrets": {"HF_TOKEN": "hf_hushhush", "PIN": "1"},
            "envs": {
                "WANDB_API_KEY": "wandb-hushhush",
                "DB": "postgres://app:hushhush@db/app",
                "SOURCE": "https://example.com/data?token=hushhush",
                "MAX_TOKENS": "4096",
                "TOKENIZER": "gpt2-large",
            },
            "file_mounts": {"/weights": "https://app:hushhush@example.com/w?X-Amz-Signature=hushhush"},
            "run": "login hf_hushhush wandb-hushhush\nsleep 1\n",
        }
    )
    assert "hushhush" not in text
    task = yaml.safe_load(text)
    assert task["secrets"] == {"HF_TOKEN": "<redacted>", "PIN": "<redacted>"}
    assert (task["envs"]["MAX_TOKENS"], task["envs"]["TOKENIZER"]) == ("4096", "gpt2-large")
    assert text.endswith("run: |\n  login <redacted> <redacted>\n  sleep 1\n")


def test_a_pipeline_reads_back_as_the_same():
    documents = [
        {"name": "both"},
        {"name": "a", "run": "echo é"},
        {"name": "b", "num_nodes": 2, "run": "true"},
    ]
    assert parse_dag(list(yaml.safe_load_all(shown(*documents)))).dag == parse_dag(documents).dag
