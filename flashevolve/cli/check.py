"""Runs `flashevolve check`, which makes one tiny call to each role's model and says how it went."""

import argparse
from collections.abc import Iterator
from typing import Any

import attrs
import trio

from flashevolve._util.diagnostics import describe_error
from flashevolve.backend import Reply
from flashevolve.cli import flags
from flashevolve.cli.command import Answer
from flashevolve.cli.progress import diagnostics_as_notes
from flashevolve.errors import ConfigError, ModelError, TransientError
from flashevolve.models.failures import UNUSED_SETTINGS, descriptions
from flashevolve.models.model import Model, connect, request_for
from flashevolve.models.usage import checked_reply, price_of, table_source

# The limit leaves a model room to reason, and only the tokens that it uses are billed.
_ASKED = {"messages": [{"role": "user", "content": "Reply with OK."}], "max_tokens": 1024}
_SECONDS = 120.0
_QUOTED = 60


@attrs.frozen
class _Check:
    """Holds the outcome of one role's call. `status` is the exit status that it calls for."""

    role: str
    model: Model
    reply: Reply | None = None
    seconds: float = 0.0
    error: str | None = None
    status: int = 0


def check(options: argparse.Namespace) -> Answer:
    """Call each role's model once, with its settings and no retries."""
    if not options.model:
        raise ConfigError("name the model to check, as in --model openai/gpt-6-luna")
    models = flags.with_settings(flags.named_models(options, options.model), options)
    with diagnostics_as_notes():
        checks = [trio.run(_call, *each, options.timeout or _SECONDS) for each in models.items()]
    failed = [each for each in checks if each.status]
    problem = failed and f"the {failed[0].role} model failed: {failed[0].error}"
    fields = {"ok": not failed, "error": problem or None}
    return Answer(
        "\n\n".join("\n".join(_lines(each)) for each in checks),
        {**fields, "roles": {each.role: _fields(each) for each in checks}},
        max(each.status for each in checks),
    )


async def _call(role: str, model: Model, seconds: float) -> _Check:
    request = request_for(model, _ASKED, seed=0, bulk=False)
    try:
        backend = connect(model)
        try:
            await backend.open()
            began = trio.current_time()
            with trio.fail_after(seconds):
                reply = checked_reply(await backend.complete(request), request)
        finally:
            await backend.aclose()
    except trio.TooSlowError:
        late = f"no answer came in {seconds:g} s. Check the server, or raise --timeout."
        return _Check(role, model, error=late, status=1)
    except (ConfigError, ModelError) as error:
        said = describe_error(error)
        if isinstance(error, TransientError):
            said = f"{said.rstrip('.')}. This may pass, and a run would try again."
        return _Check(role, model, error=said, status=2 if isinstance(error, ConfigError) else 1)
    answered = _Check(role, model, reply, trio.current_time() - began)
    only_our_limit = reply.fault == "cut_off" and request.max_tokens == _ASKED["max_tokens"]
    if reply.fault is None or only_our_limit:
        return answered
    return attrs.evolve(answered, error=reply.note or "the reply was empty", status=1)


def _lines(done: _Check) -> Iterator[str]:
    yield f"{done.role}: {done.model.source} {'FAILED' if done.status else 'works'}"
    if done.error:
        yield f"  Cause    {done.error}"
    if reply := done.reply:
        text = " ".join(reply.text.split())[:_QUOTED]
        yield f"  Reply    {text!r} in {done.seconds:.1f} s"
        counted = ", estimated since the server does not report them all" if reply.estimated else ""
        reasoned = f" ({reply.reasoning_tokens:,} of reasoning)" if reply.reasoning_tokens else ""
        yield (
            f"  Tokens   {reply.prompt_tokens:,} in, {reply.completion_tokens:,} out"
            f"{reasoned}{counted}"
        )
        for name, change in descriptions(reply.adjustments).items():
            yield f"  {'Dropped' if name in UNUSED_SETTINGS else 'Note':9}the model {change}"
    yield f"  Price    {_price_text(done)}"


def _price_text(done: _Check) -> str:
    if (price := price_of(done.model)) is None:
        flag = flags.price_flag(done.role)
        return f"unknown, so --max-cost needs {flag} IN,OUT, the prices of a million tokens"
    rates = [f"${price.input:g} in", f"${price.output:g} out"]
    if price.cached != price.input:
        rates.append(f"${price.cached:g} cached")
    source = "as given" if done.model.price else f"from {table_source()}"
    spent = f"; this call cost ${price.cost(done.reply):.6f}" if done.reply else ""
    return f"{', '.join(rates)}, for a million tokens, {source}{spent}"


def _fields(done: _Check) -> dict[str, Any]:
    price, reply = price_of(done.model), done.reply
    return {
        "model": done.model.source,
        "ok": not done.status,
        "error": done.error,
        "reply": reply and reply.text,
        "seconds": round(done.seconds, 3),
        "prompt_tokens": reply and reply.prompt_tokens,
        "completion_tokens": reply and reply.completion_tokens,
        "adjustments": list(descriptions(reply.adjustments if reply else ())),
        "price": price and attrs.asdict(price),
        "cost": price and reply and price.cost(reply),
    }
