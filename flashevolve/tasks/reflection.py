"""Asks the reflection model, with a shorter prompt each time that the server refuses one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from flashevolve._util.diagnostics import announce_unused
from flashevolve.backend import Reply
from flashevolve.context import Context
from flashevolve.errors import RequestRefused
from flashevolve.rows.row import with_images
from flashevolve.tasks.task import Trace

FIRST_LIMIT = 120_000  # characters
_COMPACT_LIMIT = 1_600
_COMPACT_TOKENS = 48
_COMPACT_TEMPERATURE = 0.7
_MOST_IMAGES = 12
_ABOUT_IMAGES = (
    "The cases' images are attached in the order of the cases, up to {most} of them.\n\n"
)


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
) -> tuple[Reply, int | None]:
    """Return the reply, and the limit for later prompts to start from.

    A compact prompt has no images. If the server refuses a prompt that has some, half of them go
    before any text does, or all if the model takes none.
    """
    images = () if compact else images[:_MOST_IMAGES]
    prompt = prompt_within(limit or (_COMPACT_LIMIT if compact else FIRST_LIMIT))
    while True:
        text = _ABOUT_IMAGES.format(most=len(images)) + prompt if images else prompt
        try:
            reply = await ctx.complete(
                "reflection",
                [{"role": "user", "content": with_images(text, images)}],
                max_tokens=_COMPACT_TOKENS if compact else None,
                temperature=_COMPACT_TEMPERATURE if compact else None,
            )
        except RequestRefused as error:
            if images:
                if error.cause == "unsupported":
                    announce_unused("the reflection model takes no images, so it is shown none")
                images = images[: len(images) // 2] if error.cause == "too_long" else ()
                continue
            limit, refused = len(prompt) // 2, prompt
            prompt = prompt_within(limit)
            if len(prompt) > 0.9 * len(refused):
                raise
        else:
            return reply, limit
