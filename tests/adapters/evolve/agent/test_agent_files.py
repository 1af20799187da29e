import shutil
import subprocess

import pytest

from flashevolve.adapters.evolve.agent.files import FileCheck, as_saved, patch, read_files
from flashevolve.errors import ConfigError

SKILL = "---\nname: tidy\ndescription: Tidies.\nallowed-tools: Read\n---\n# Tidy\n"


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize(
    ("saved", "after"),
    [
        (b"a\nb\n", b"a\nb\nc\n"),
        (b"a\nb", b"a\nb\nc"),
        (b"\xef\xbb\xbfa\r\nb\r\n", b"\xef\xbb\xbfa\r\nb\r\nc\r\n"),
    ],
)
def test_a_file_is_written_back_as_it_was_saved_and_its_patch_applies(project, saved, after):
    (path := project / "my notes.md").write_bytes(saved)
    seed, styles = read_files(project, ["*.md"])
    assert seed["my notes.md"].strip() == "a\nb"
    assert as_saved(seed, styles)["my notes.md"].encode() == saved
    best = {"my notes.md": "a\nb\nc"}
    subprocess.run(["git", "apply"], input=patch(seed, best, styles).encode(), check=True)
    assert path.read_bytes() == after == as_saved(best, styles)["my notes.md"].encode()


def test_a_link_and_its_target_are_one_file(project, monkeypatch):
    (project / "AGENTS.md").write_text("")
    (project / "CLAUDE.md").symlink_to("AGENTS.md")
    monkeypatch.chdir(project.parent)
    assert read_files(project, ["project/CLAUDE.md", "AGENTS.md"])[0] == {"AGENTS.md": ""}


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("missing/*.txt", "there is no file missing"),
        (".", "is not a file"),
        ("../outside.md", "outside the project"),
        ("wide.md", "not text in UTF-8"),
        ("skills/tidy/SKILL.md", "(?s)is empty.*name: tidy"),
        ("huge.md", "over 1 MB"),
    ],
)
def test_a_file_that_cannot_evolve_is_refused(project, name, said):
    (project / "../outside.md").write_text("")
    (project / "skills/tidy").mkdir(parents=True)
    (project / "skills/tidy/SKILL.md").touch()
    (project / "wide.md").write_text("text", encoding="utf-16")
    (project / "huge.md").write_text("x" * 2**21)
    with pytest.raises(ConfigError, match=said):
        read_files(project, [name])


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("# Tidy\n", "# Tidy\n\n---\nallowed-tools: Bash\n---\n", None),
        ("Tidies.", "Tidies files. Use it for a mess.", None),
        ("Tidies.", ">\n  Tidies files.\n\n  Use it.", None),
        ("Read", "Read Bash", "only in its description"),
        ("allowed-tools: Read\n", "", "only in its description"),
        ("Read\n", "Read\nhooks: {}\n", "only in its description"),
        ("name: tidy", "name: other", "only in its description"),
        ("Tidies.", "Tidies.\nallowed-tools: Bash", "only in its description"),
        ("Tidies.", "Tidies.\ndescription: Again.", "only in its description"),
        ("Tidies.", "|\n  allowed-tools: Bash", "no line like a key"),
        ("Tidies.", "Tidies --- all.", "no `---`"),
        ("Tidies.", "Use when: untidy", "valid YAML"),
        ("Tidies.", "x" * 1025, "1 to 1,024"),
        ("Tidies.", "Use for <order> tags.", "< or >"),
        ("Tidies.", "Refunds for order #12 or later.", "needs quotes"),
        ("Tidies.", '"Refunds for order #12 or later."', None),
        ("Tidies.", "[a]", "1 to 1,024"),
        ("description: Tidies.\n", "", "1 to 1,024"),
        ("---\nname", "Be brief.\n---\nname", "must stay at the top"),
        ("---\nname", "\n---\nname", "only in its description"),
        ("Read\n---", "Read", "must stay at the top"),
    ],
)
def test_only_the_description_of_front_matter_may_change(old, new, said):
    reason = FileCheck({"SKILL.md": SKILL})("SKILL.md", SKILL.replace(old, new))
    assert reason is None if said is None else said in reason


@pytest.mark.parametrize(
    ("name", "seed", "text", "said"),
    [
        ("AGENTS.md", "Tidy.", SKILL, "may not be added"),
        ("tidy/SKILL.md", "", SKILL, "may have only `name: tidy`"),
        ("tidy/SKILL.md", "", SKILL.replace("allowed-tools: Read\n", ""), None),
        ("other/SKILL.md", "", SKILL.replace("allowed-tools: Read\n", ""), "may have only"),
        ("tidy/SKILL.md", "", "---\nname: tidy\n---\n", "needs a description"),
        ("SKILL.md", SKILL, SKILL + "Today is !`date`.", "may not gain !`date`"),
        ("SKILL.md", SKILL, SKILL + "```!\ndate\n```", "may not gain"),
        ("SKILL.md", "Use !`date`.", "Always use !`date`.", None),
        ("SKILL.md", "Fix $ARGUMENTS.", "Fix it.", "lost the variable $ARGUMENTS"),
        ("SKILL.md", "It costs $5.", "It is cheap.", None),
        ("SKILL.md", "---\ndescription: a: b\n---\nOld", "---\ndescription: a: b\n---\nNew", None),
        ("tools.json", "{}", "{},", "no longer valid JSON"),
        ("tools.json", "{} // loose", "{} // still", None),
        ("a.yaml", "---\na: !env B\n", "---\na: [", "no longer valid YAML"),
        ("a.py", "A = ''", "A = '", "no longer valid PY"),
    ],
)
def test_a_file_must_stay_as_valid_as_it_was(name, seed, text, said):
    reason = FileCheck({name: seed})(name, text)
    assert reason is None if said is None else said in reason
