"""Asks a model, with a shorter request each time that the server refuses one.

Servers seldom say how much they would take, so the limit is halved until a request is served.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from flashevolve._util.diagnostics import announce_unused
from flashevolve.backend import Message, Reply
from flashevolve.context import Context
from flashevolve.errors import RequestRefused
from flashevolve.rows.row import with_images
from flashevolve.tasks.task import Trace

FIRST_LIMIT = 120_000  # characters
_COMPACT_LIMIT = 1_600
_COMPACT_TOKENS = 48
_COMPACT_TEMPERATURE = 0.7
MOST_IMAGES = 12
_SMALLEST_LIMIT = 200
_WORTH_SENDING = 0.9  # of the size of the refused request
_ABOUT_IMAGES = (
    "The cases' images are attached in the order of the cases, up to {most} of them.\n\n"
)


class Exchange(NamedTuple):
    """The request that was served, its reply, and the limit that it was written within."""

    messages: list[Message]
    reply: Reply
    limit: int


def images_in(traces: Iterable[Trace]) -> list[str]:
    """Return the URLs of some runs' images, with the worst run's first, as its records are."""
    ordered = sorted(traces, key=lambda trace: trace["score"])
    return [url for trace in ordered for url in trace.get("images", ())]


async def ask(
    ctx: Context,
    prompt_within: Callable[[int], str],
    limit: int | None,
    *,
    compact: bool,
    images: Sequence[str] = (),
    component: str = "",
) -> tuple[Reply, int | None]:
    """Send the reflection model one prompt. Return the reply, and any limit for later prompts.

    A compact prompt has no images. A watcher is told of the exchange, under its `component`.
    """
    first = limit or (_COMPACT_LIMIT if compact else FIRST_LIMIT)
    served = await ask_within(
        ctx,
        "reflection",
        lambda room: [{"role": "user", "content": prompt_within(room)}],
        first,
        images=() if compact else images[:MOST_IMAGES],
        about_images=_ABOUT_IMAGES,
        max_tokens=_COMPACT_TOKENS if compact else None,
        temperature=_COMPACT_TEMPERATURE if compact else None,
    )
    content = served.messages[-1]["content"]
    prompt = content if isinstance(content, str) else served.messages
    ctx.add_detail(component=component, prompt=prompt, reply=served.reply.text)
    return served.reply, limit if served.limit == first else served.limit


async def ask_within(
    ctx: Context,
    role: str,
    messages_within: Callable[[int], list[Message]],
    limit: int,
    *,
    images: Sequence[str] = (),
    about_images: str = "",
    **settings: Any,
) -> Exchange:
    """Send text messages that are written within a limit, in characters, lowering it as needed.

    `images` go with the last message, after `about_images`. If a request that has some is refused,
    half of them go before any text does, or all if the model takes none. Raises `RequestRefused`
    once the request can get no shorter.
    """
    messages = messages_within(limit)
    while True:
        request = messages
        if images:
            text = about_images.format(most=len(images)) + messages[-1]["content"]
            request = [*messages[:-1], {**messages[-1], "content": with_images(text, images)}]
        try:
            return Exchange(request, await ctx.complete(role, request, **settings), limit)
        except RequestRefused as error:
            if images:
                if error.cause == "unsupported":
                    announce_unused(f"the {role} model takes no images, so it is shown none")
                images = images[: len(images) // 2] if error.cause == "too_long" else ()
                continue
            refused = size_of(messages)
            while size_of(messages) >= _WORTH_SENDING * refused:
                if (limit := min(limit, refused) // 2) < _SMALLEST_LIMIT:
                    raise
                messages = messages_within(limit)


def size_of(messages: Iterable[Message]) -> int:
    """Count the characters that a limit applies to, which leave out the system message."""
    return sum(len(each["content"]) for each in messages if each["role"] != "system")
