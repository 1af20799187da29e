import pytest

from flashevolve._util.text import clip, clip_end, fit, one_line


@pytest.mark.parametrize("limit", [1, 10, 41, 42, 43, 100, 4_999])
def test_a_clipped_text_is_within_its_limit(limit):
    assert 0 < len(clip("x" * 5_000, limit)) <= limit


def test_cuts_have_the_marks_that_recorded_prompts_hold():
    assert clip("a" * 50 + "z" * 50, 50) == "aaaaa[... 90 characters cut ...]zzzzz"
    assert clip("short", 5) == clip_end("short", 5) == "short"
    assert one_line("one\n two three", 10) == "one two..."


def test_only_the_longest_texts_are_cut_to_fit():
    short, first, second = fit(["s" * 100, "a" * 5_000, "b" * 9_000], 1_100)
    assert short == "s" * 100
    assert 480 < len(first) == len(second) <= 500
