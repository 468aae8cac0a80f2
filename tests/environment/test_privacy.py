import platform

import pytest

from cudnn_guard.environment import redact
from cudnn_guard.environment.anonymity import anonymise

SECRET = "Zx9" * 8


@pytest.mark.parametrize(
    "template",
    [
        "hf_{}",
        "using sk-{} now",
        "https://ada:{}@example.org/x",
        "Authorization: Bearer {}",
        "WANDB_API_KEY={}",
        "--hf-token {}",
        '{{"password": "{} more"}}',
        "https://example.org/x?X-Amz-Signature={}&b=1",
        "-----BEGIN RSA PRIVATE KEY-----\n{}\n",
    ],
)
def test_secrets_are_removed(template):
    text = redact(template.format(SECRET))
    assert SECRET not in text
    assert "<redacted>" in text


@pytest.mark.parametrize(
    "text",
    ["max_tokens=512 pad_token='<pad>'", "query, key: (2, 8, 64)", "token=None", "CUDNN_STATUS_BAD_PARAM in task-12"],
)
def test_ordinary_text_is_kept(text):
    assert redact(text) == text


def test_names_of_people_and_machines_are_removed(monkeypatch):
    monkeypatch.setenv("HOME", "/users/ada")
    monkeypatch.setenv("USER", "ada")
    monkeypatch.setattr(platform, "node", lambda: "node7.lab.example")
    text = "/users/ada/env /home/bob/x /scratch/ada/y C:\\Users\\eve\\z node7 node7.lab.example adam"
    assert anonymise(text) == "~/env ~/x /scratch/<user>/y ~\\z <host> <host> adam"


def test_default_accounts_do_not_garble_paths(monkeypatch):
    monkeypatch.setenv("USER", "nvidia")
    assert anonymise("/opt/nvidia/cudnn/lib") == "/opt/nvidia/cudnn/lib"
