"""A folder with a quiz in it, a server on loopback, and the command called in this process."""

import json
import sys
from pathlib import Path

import pytest
import quiz
from loopback import serve

from flashevolve.cli import main


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    # The quiz is small so as to be quick, and stands for a file that is large enough to split.
    monkeypatch.setattr("flashevolve.cli.optimize.FEW_ROWS", 0)
    quiz.write(tmp_path / "quiz.csv", quiz.rows("all", 60))
    with serve(quiz.answer) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.delenv("OPENAI_API_KEY", raising=False)
        yield server


@pytest.fixture
def text(capsys):
    def command(line, *more, status=0):
        code = main([*line.split(), *more])
        out, err = capsys.readouterr()
        assert code == status, err
        assert "PYTHONDEVMODE" not in err
        return out, err

    return command


@pytest.fixture
def run(text):
    return lambda line, *more, status=0: json.loads(text(line, *more, "--json", status=status)[0])


@pytest.fixture
def few_topics(server):
    """Rewrites the quiz on eight topics, so that every split of it has rows on each."""
    rows = [row for row in quiz.rows("all", 240) if int(row["answer"][1:]) < 8]
    quiz.write(Path("quiz.csv"), rows)
