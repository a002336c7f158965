import shlex

import pytest

from drynpu.masking import Secrets, mask_secrets

MASKED = [
    "train.py --hub_token @@ --lr 0.1",
    "train.py --api-key=@@ --wandb_key @@ -password @@ --clientSecret @@ --hf.token=@@",
    "env HF_TOKEN=@@ AWS_SECRET_ACCESS_KEY=@@ PGPASSWORD=@@ python train.py +logger.api_key=@@",
    "fetch https://user:@@<at>example.invalid/data --store=redis://:@@<at>example.invalid:1/0",
    "fetch 'https://example.invalid/data?part=1&access_token=@@&X-Amz-Signature=@@&n=2'",
    "curl -H 'Authorization: @@' -u me:@@ -H 'X-Api-Key: @@'",
    "sh -c 'HF_TOKEN=@@ python train.py --token @@ --password \"@@\" --lr 1'",
    """train.py --config '{"lr": 1, "api_key": "@@"}'""",
    "python -c 'login(token=\"@@\")'",
]


@pytest.mark.parametrize("secret", ["x1", "made-Up.value/9"])
@pytest.mark.parametrize("command", MASKED)
def test_only_the_secret_is_masked(command, secret):
    given, masked = (shlex.split(command.replace("@@", value).replace("<at>", "@")) for value in (secret, "***"))
    assert mask_secrets(given) == masked


def test_a_secret_is_masked_whole():
    given = ["--password", "two words", "--password=a b&c", "db://me:p@ss@host/x", "--token", "-dash"]
    assert mask_secrets(given) == ["--password", "***", "--password=***", "db://me:***@host/x", "--token", "***"]


def test_a_token_is_known_by_its_shape_or_its_variable(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "made-up-and-long")
    given = ["hf_" + "madeUp" * 6, "-t", "made-up-and-long", f"https://{'madeUp' * 4}@example.invalid"]
    assert mask_secrets(given) == ["***", "-t", "***", "https://***@example.invalid"]


def test_ordinary_arguments_stay():
    given = shlex.split(
        "train.py --max_new_tokens 20 --tokenizer gpt2 --pad_token_id 0 --eos_token '</s>' --use_auth_token --lr 1 "
        "--token_file t.txt --keep 2 --author me tests/test_token.py::test_key[a] -k token ssh://git@example.invalid "
        "tcp://a-rather-long-host-name:29500 http://example.invalid:80/a@b python -u train.py"
    )
    assert mask_secrets(given) == given


def test_other_text_that_quotes_a_secret():
    secrets = Secrets(["--token", "made-up", "--password", "1"])
    assert secrets.mask("test[made-up-1] ftp://a:b@c") == "test[***-1] ftp://a:***@c"
