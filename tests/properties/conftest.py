import sys

import commands
import pytest
from loopback import serve


@pytest.fixture
def provider(tmp_path, monkeypatch):
    """A project in the working folder, and the provider that its commands reach."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    commands.write_project()
    provider = commands.Provider()
    with serve(provider) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "a-key-for-the-loopback-server")
        yield provider
