from hypothesis import given
from hypothesis import strategies as st
from toy import seeded

from flashevolve._util.text import differences

LINES = st.lists(st.sampled_from(["", "a", "Label: yes", "Label: no", "Be brief."]), max_size=12)


@seeded(100)
@given(LINES, LINES)
def test_the_differences_turn_one_text_into_the_other(old, new):
    patched = list(old)
    for gone, written in reversed(list(differences(old, new))):
        assert old[gone] != new[written]
        patched[gone] = new[written]
    assert patched == new


def test_a_line_added_among_many_that_repeat_is_the_only_difference():
    old = ["Label: yes", "Label: no"] * 1000
    new = [*old[:700], "Be brief.", *old[700:]]
    assert list(differences(old, new)) == [(slice(700, 700), slice(700, 701))]
