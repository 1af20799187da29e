"""`optimize --config FILE`."""

from pathlib import Path

import pytest
import quiz

from flashevolve.cli.arguments import parse
from flashevolve.errors import ConfigError


def parsed(content, *flags, encoding="utf-8"):
    Path("kit").mkdir(exist_ok=True)
    Path("kit/run.toml").write_bytes(content.encode(encoding))
    return parse(["optimize", "--config", "kit/run.toml", *flags])


def test_the_file_says_what_the_flags_would():
    options = parsed(
        'input = ["a", "b"]\nanswer = ""\nprompt = "100% café"\nmax_tokens = 1e6\nminutes = 2\n'
        "price = [0.15, 0.6]\nreflection-price = '1,2'\nseed = -1\ndry-run = true\n",
        "x.csv",
    )
    flags = "optimize x.csv --input a --input b --answer= --max-tokens 1000000 --minutes 2 "
    flags += "--price 0.15,0.6 --reflection-price 1,2 --seed -1 --dry-run --prompt"
    assert {**vars(options), "config": None} == vars(parse([*flags.split(), "100% café"]))


def test_flags_win_even_with_their_default_values():
    content = 'data = "a.csv"\ninput = "a"\nseed = 5\nminutes = 1'
    options = parsed(content, "--seed", "0", "b.csv", "--input", "b")
    assert (options.data, options.input, options.seed, options.minutes) == ("b.csv", ["b"], 0, 1)


def test_paths_start_from_the_file():
    Path("kit/weights").mkdir(parents=True)
    options = parsed(
        'data = "a.xlsx#S"\nval = "hf:owner/name#test"\ntest = "/b.csv"\nrun-dir = "~/run"\n'
        'teacher-model = "local/weights"\n'
        'metric = "m.py:f"\nmodel = "local/weights"\nreflection-model = "local/owner/name"'
    )
    assert (options.data, options.val) == ("kit/a.xlsx#S", "hf:owner/name#test")
    assert (options.test, options.run_dir) == ("/b.csv", "~/run")
    assert options.metric == f"{Path('kit/m.py').resolve()}:f"
    assert (options.model, options.reflection_model) == ("local/kit/weights", "local/owner/name")
    assert options.teacher_model == "local/kit/weights"


def test_a_file_saved_on_windows(capsys):
    content = 'data = "a.csv"\r\nprompt = """\r\ncafé\r\nau lait"""\r\n'
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        assert parsed(content, encoding=encoding).prompt == "café\nau lait"
    assert capsys.readouterr().err.count("read as Windows-1252: line 3") == 1


def test_a_file_pasted_from_a_chat():
    assert parsed('```toml\ndata = "a.csv"\n```\n').data == "kit/a.csv"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("max-metrik-calls = 5", "no setting 'max-metrik-calls'. Did you mean 'max-metric-calls'?"),
        ("zzz = 5", "The settings are: data,"),
        ("[optimize]\nseed = 1", "with no [heading]"),
        ("max-tokens = '500'", "max-tokens must be a whole number without quotes, as in"),
        ("max-tokens = 1.5", "must be a whole number"),
        ("seed = true", "got true"),
        ("minutes = nan", "above 0"),
        ("answer = 2024", "answer must be text in quotes"),
        ("input = [1]", "a list of them"),
        ("dry-run = 'yes'", "true or false"),
        ("price = 3", "two numbers"),
        ("run-dir = 'a'\nrun_dir = 'b'", "run-dir is set twice"),
        ("seed = 1\nmodel = openai/m", "line 2"),
        ("seed =\xa01", "non-breaking spaces"),
        ("seed = " + "[" * 5000, "not valid TOML"),
        ('data = "a\\u0000"', "NUL"),
        ("", "give DATA"),
    ],
    ids=lambda text: text[:20],
)
def test_mistakes_name_the_fix(content, message):
    with pytest.raises(ConfigError) as error:
        parsed(content)
    assert message in str(error.value)


def test_a_run_from_a_file_resumes_from_another_folder(run, monkeypatch):
    parsed('data = "rows.csv"\nmodel = "openai/m"\nrun-dir = "run"\nmetric = "m.py:f"')
    quiz.write(Path("kit/rows.csv"), quiz.rows("all", 30))
    Path("kit/m.py").write_text("def f(row, reply): return float(row['answer'] in reply)")
    assert run("optimize --config kit/run.toml --max-metric-calls 9")["run_dir"] == "kit/run"
    monkeypatch.chdir("kit")
    assert run("optimize --config run.toml --max-metric-calls 60")["proposals"]
    assert "no file" in run("optimize --config missing.toml", status=2)["error"]
