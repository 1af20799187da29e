"""A refused request is sent again shorter, and sizes are counted one way."""

import pytest

from flashevolve.errors import RequestRefused
from flashevolve.tasks.guards import count_tokens
from flashevolve.tasks.reflection import ask_within

SYSTEM = {"role": "system", "content": "A long playbook. " * 10_000}


class Server:
    """Stands in for a stage's context, and serves requests up to a size and a number of images."""

    def __init__(self, characters, images=0):
        self.most, self.seen = (characters, images), []

    async def complete(self, role, messages):
        content = messages[-1]["content"]
        text, *images = [{"text": content}] if isinstance(content, str) else content
        self.seen.append((len(text["text"]), len(images)))
        if len(text["text"]) > self.most[0] or len(images) > self.most[1]:
            raise RequestRefused("too long", cause="too_long")
        return "served"


def within(limit):
    return [SYSTEM, {"role": "user", "content": "x" * min(limit, 4000)}]


async def test_images_go_first_and_then_the_text_is_halved():
    server = Server(1500)
    served = await ask_within(server, "reflection", within, 100_000, images=["http://a"] * 2)
    assert server.seen == [(4000, 2), (4000, 1), (4000, 0), (2000, 0), (1000, 0)]
    assert served == (within(1000), "served", 1000)


async def test_a_request_that_cannot_shrink_is_not_sent_again():
    server = Server(1500)
    with pytest.raises(RequestRefused):
        await ask_within(server, "reflection", lambda _: within(4000), 100_000)
    assert len(server.seen) == 1


@pytest.mark.parametrize(("text", "tokens"), [("", 0), ("hello", 2), ("привет", 3), ("日本語", 3)])
def test_other_scripts_take_more_tokens(text, tokens):
    assert count_tokens(text) == tokens
