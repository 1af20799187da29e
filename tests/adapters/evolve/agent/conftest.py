import os

import pytest
from agent_upstream import ANTHROPIC_KEY, OPENAI_KEY, tool_using_model
from loopback import serve
from sandboxing import needs_sandbox


@pytest.fixture
def upstream(monkeypatch):
    """A model on 127.0.0.1, at which this process's environment points both services."""
    for name in [name for name in os.environ if name.startswith(("OPENAI_", "ANTHROPIC_"))]:
        monkeypatch.delenv(name)
    with serve(tool_using_model) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", OPENAI_KEY)
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url.removesuffix("/v1"))
        monkeypatch.setenv("ANTHROPIC_API_KEY", ANTHROPIC_KEY)
        yield server


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty project that is the working folder. Its copies go beside it."""
    (tmp_path / "temporary").mkdir()
    (folder := tmp_path / "project").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    monkeypatch.chdir(folder)
    return folder.resolve()


@pytest.fixture(params=[pytest.param(True, marks=needs_sandbox), False], ids=["sandbox", "plain"])
def isolated(request):
    return request.param
