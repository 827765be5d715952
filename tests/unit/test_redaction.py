import pytest

from hpcjobs.redaction import Secrets, is_credentials_file

SECRET = """
    HF_TOKEN=supersecret AWS_ACCESS_KEY_ID=FAKEawsid0000004 OPENAI_KEY=sk-old-value PGPASSWORD=swordfish
    AWS_SECRET_ACCESS_KEY=/K7MDENG/bPxRfiCYEXAMPLEKEY HF_TOKEN_READ=0a1b2c3d4e5f6a7b GITHUB_PAT=FAKEfake0001
    SLACK_WEBHOOK_URL=https://example.invalid/T0/B0/x
    SERVICE_KEY=550e8400-e29b-41d4-a716-446655440000 ANYTHING=hf_abcdefghijklmnopqrstuvwxyzABCDEFGH
"""
HARMLESS = """
    TOKENIZERS_PARALLELISM=false MAX_TOKENS=512 TOKEN_BUDGET=1000000000 EOS_TOKEN=<|endoftext|> SORT_KEY=validation_loss
    METRIC_KEY=val/F1_macro S3_KEY=data/train-0001.tar TOKEN_MODEL=bert-base-uncased HF_TOKEN_PATH=/home/me/token
    GOOGLE_APPLICATION_CREDENTIALS=/home/me/key.json SSH_AUTH_SOCK=/tmp/ssh-0a1b2c3d4e5f6a7b/agent.1 PWD=/home/me/work
    AUTH_URL=https://example.invalid/login GIT_COMMIT=0a1b2c3d4e5f6a7b0a1b2c3d4e5f6a7b DB_PASSWORD=password
    MODEL_KEY=Llama-3-8B-Instruct DATA_KEY=datasets/imagenet-1k
"""


@pytest.mark.parametrize("variable", (SECRET + HARMLESS).split())
def test_which_variables_are_secrets(variable):
    name, value = variable.split("=")
    (secrets := Secrets()).add_variable(name, value)
    assert secrets.hidden(f"a {value} b") == ("a [secret] b" if variable in SECRET.split() else f"a {value} b")


def test_of_two_variables_with_one_value_the_renewed_one_counts():
    earlier, later = Secrets(), Secrets()
    for name, value in (("A_TOKEN", "FAKE-first"), ("B_TOKEN", "FAKE-second")):
        earlier.add_variable(name, "FAKE-first")
        later.add_variable(name, value)
    assert later.filled("".join(earlier.split("Bearer FAKE-first"))) == "Bearer FAKE-second"


def test_each_line_of_a_private_key_is_hidden(tmp_path):
    (tmp_path / "prod.env").write_text('PRIVATE_KEY="FAKE+first/line\nFAKE+second/line"\n')
    (secrets := Secrets()).add_env_files_in(str(tmp_path))
    assert secrets.hidden("> FAKE+second/line") == "> [secret]"


def test_which_files_hold_credentials():
    theirs = """
        secrets.yaml .secrets.toml secrets.prod.yaml secrets_prod.yaml aws_credentials.json credentials api_keys.txt
        client_secret_12.apps.json .env .env.local prod.env
    """
    ordinary = "secret_sharing.yaml secretary.yaml credential_stuffing.json secrets.py tokens.json env.yaml"
    assert all(map(is_credentials_file, theirs.split())) and not any(map(is_credentials_file, ordinary.split()))
