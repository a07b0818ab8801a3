"""What a worker makes of credentials that were read on another machine."""

import os
import socket

import pytest
from huggingface_hub import constants, get_token

from aviary.cluster.environment import adopt_credentials, read_credentials


@pytest.fixture(autouse=True)
def node(monkeypatch, tmp_path):
    bare = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "HF_", "HUG"))}
    files = {name: str(tmp_path / name) for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE")}
    monkeypatch.setattr(os, "environ", bare | files)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))


def test_a_key_does_not_get_the_session_token_of_the_nodes_own():
    os.environ |= {"AWS_ACCESS_KEY_ID": "temporary", "AWS_SESSION_TOKEN": "expired"}
    adopt_credentials({})
    assert os.environ["AWS_SESSION_TOKEN"] == "expired"
    adopt_credentials({"AWS_ACCESS_KEY_ID": "lasting"})
    assert (os.environ["AWS_ACCESS_KEY_ID"], os.environ.get("AWS_SESSION_TOKEN")) == ("lasting", None)


def test_a_profile_is_used_only_where_it_exists(tmp_path):
    adopt_credentials({"AWS_PROFILE": "laptop"})
    assert "AWS_PROFILE" not in os.environ
    (tmp_path / "AWS_CONFIG_FILE").write_text("[profile laptop]\nregion = eu-west-1\n")
    adopt_credentials({"AWS_PROFILE": "laptop"})
    assert os.environ["AWS_PROFILE"] == "laptop"


def test_a_hub_login_is_passed_on_and_stays_renewable_where_its_file_is(tmp_path, monkeypatch):
    (tmp_path / "token").write_text("hf_first")
    credentials = read_credentials()
    (tmp_path / "token").write_text("hf_renewed")
    adopt_credentials(credentials)
    assert get_token() == "hf_renewed"
    monkeypatch.setattr(socket, "gethostname", lambda: "a-node-with-another-login")
    adopt_credentials(credentials)
    assert get_token() == "hf_first"
