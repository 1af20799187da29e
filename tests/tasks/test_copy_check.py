"""The check for copied rows gives the same answers when long rows fill several blocks."""

import trio
import trio.testing

from flashevolve.tasks.guards import CopyCheck

SHARED = "every one of these documents opens with the same words"
DOCUMENTS = [" ".join([SHARED, *(f"d{n}w{at}" for at in range(8000))]) for n in range(3)]


def test_a_copy_is_traced_to_its_row_and_shared_words_are_free():
    check, quote = CopyCheck(DOCUMENTS), " ".join(f"d2w{at}" for at in range(7000, 7008))
    assert check.find(f"Say that {quote}.") == (2, quote)
    assert check.find(quote.rpartition(" ")[0]) is None
    assert check.find(SHARED) is None
    assert CopyCheck(DOCUMENTS, secret=True).find(SHARED).index_of_input == 0
    assert CopyCheck(DOCUMENTS, seed=quote).find(quote) is None


async def test_other_tasks_run_while_long_rows_are_indexed():
    with trio.testing.assert_checkpoints():
        await CopyCheck(DOCUMENTS).build_index()
