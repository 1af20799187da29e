"""Reports runs, stages and model calls as OpenTelemetry spans, by its GenAI conventions.

A span holds names and numbers. It holds no error's message, since a server or a metric may quote a
prompt in one. Only a request that is sent has a span, and only that span has `gen_ai.usage`, so the
sum over all spans is the bill, however often the run was resumed.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias
from urllib.parse import urlsplit

import trio

from flashevolve import events as ev
from flashevolve._util.diagnostics import current_run, first_error, redacted
from flashevolve.backend import Request
from flashevolve.items import Item
from flashevolve.ledger.ledger import Ledger
from flashevolve.models.model import Model, provider_and_name

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

Attributes: TypeAlias = dict[str, Any]

_PROVIDERS = {  # those that the conventions call by another name
    "azure": "azure.ai.openai",
    "azure_ai": "azure.ai.inference",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex_ai": "gcp.vertex_ai",
    "watsonx": "ibm.watsonx.ai",
    "xai": "x_ai",
}


def spans_if_wanted() -> Spans | None:
    """Return None, and import nothing, unless the application has set a tracer provider."""
    if "opentelemetry.trace" not in sys.modules:
        return None
    from opentelemetry import trace

    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return None
    return Spans(provider.get_tracer("flashevolve", ev.RELEASE))


class Spans:
    """Opens each span under the current one, which a run inherits from the code that starts it."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    @contextlib.contextmanager
    def run(self, ledger: Ledger) -> Iterator[Callable[[BaseException | None], None]]:
        """Cover a run from a start or resume to its stop. Give the function any error's cause."""
        name, state = type(ledger.workflow).__name__, ledger.state
        calls, cost = state.spend.metric_calls, state.spend.cost
        attributes = {
            "gen_ai.operation.name": "invoke_workflow",
            "gen_ai.workflow.name": name,
            "flashevolve.run.resumed": state.resumed_at > 0,
        }

        def end(cause: BaseException | None) -> None:
            reason = state.stopped.reason if state.stopped else "error"
            totals: Attributes = {
                "flashevolve.run.stop_reason": reason,
                "flashevolve.run.metric_calls": state.spend.metric_calls - calls,
                "flashevolve.run.cost": state.spend.cost - cost,
            }
            span.set_attributes(totals)
            if reason == "error":
                _fail(span, _type_of(cause))

        with self._span(f"invoke_workflow {name}", attributes) as span:
            yield end

    @contextlib.contextmanager
    def stage(self, item: Item) -> Iterator[Callable[[ev.Ended, BaseException | None, int], None]]:
        """Cover a stage. Give the function its end, any error, and the calls from the log."""
        attributes = {"flashevolve.stage": item.stage, "flashevolve.item": item.id}

        def end(ended: ev.Ended, error: BaseException | None, from_log: int) -> None:
            span.set_attribute("flashevolve.calls_from_log", from_log)
            if isinstance(ended, ev.Failed):
                _fail(span, _type_of(error))

        with self._span(f"stage {item.stage}", attributes) as span:
            yield end

    @contextlib.contextmanager
    def call(
        self, role: str, model: Model, endpoint: str, request: Request
    ) -> Iterator[Callable[[ev.ModelCalled | Exception], None]]:
        """Cover a request and its retries. Give the function its record, or what stopped it."""
        source = getattr(model.source, "priced_as", model.source)
        attributes = {
            "gen_ai.operation.name": "chat",
            **_model_attributes(source if isinstance(source, str) else "", endpoint),
            "gen_ai.request.max_tokens": request.max_tokens,
            "gen_ai.request.temperature": request.temperature,
            "gen_ai.output.type": None if request.schema is None else "json",
            "flashevolve.role": role,
        }

        def end(outcome: ev.ModelCalled | Exception) -> None:
            if isinstance(outcome, Exception):
                _fail(span, _type_of(outcome))
            elif outcome.failure:
                _fail(span, f"RequestRefused.{outcome.failure.cause}")
            else:
                span.set_attributes(_reply_attributes(outcome))

        name = attributes.get("gen_ai.request.model")
        title = f"chat {name}" if name else "chat"
        with self._span(title, attributes, is_client=not callable(model.source)) as span:
            yield end

    @contextlib.contextmanager
    def _span(
        self, name: str, attributes: Attributes, *, is_client: bool = False
    ) -> Iterator[Span]:
        from opentelemetry.trace import SpanKind

        with self._tracer.start_as_current_span(
            name,
            kind=SpanKind.CLIENT if is_client else SpanKind.INTERNAL,
            attributes=_known({**attributes, "flashevolve.run.id": current_run.get()}),
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except BaseException as error:
                if isinstance(first_error(error), trio.Cancelled):
                    span.set_attribute("flashevolve.cancelled", True)
                raise


@functools.lru_cache(256)
def _model_attributes(source: str, endpoint: str) -> Attributes:
    provider, name = provider_and_name(source) if source else ("", "")
    if provider == "litellm" and "/" in name:
        provider, _, name = name.partition("/")
    attributes: Attributes = {
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider) or "custom",
        "gen_ai.request.model": redacted(name.partition(" ")[0]) or None,  # not a command's flags
    }
    with contextlib.suppress(ValueError):  # a custom backend's endpoint can be any text
        url = urlsplit(endpoint)
        if url.scheme in ("http", "https") and " " not in endpoint:  # replicas are a list
            port = url.port or (443 if url.scheme == "https" else 80)
            attributes |= {"server.address": url.hostname, "server.port": port}
    return attributes


def _reply_attributes(call: ev.ModelCalled) -> Attributes:
    reply = call.reply
    assert reply is not None
    finish = "tool_call" if reply.tool_calls and reply.finish == "stop" else reply.finish
    attributes: Attributes = {
        "gen_ai.response.finish_reasons": ["content_filter" if reply.filtered else finish],
        "flashevolve.retries": call.retries,
        "flashevolve.cost": call.cost,
    }
    # Without a count of its own, a function may wrap a client whose spans have the real one.
    if not reply.estimated:
        attributes |= {
            "gen_ai.usage.input_tokens": reply.prompt_tokens,
            "gen_ai.usage.output_tokens": reply.completion_tokens,
            "gen_ai.usage.cache_read.input_tokens": reply.cached_tokens or None,
            "gen_ai.usage.cache_write.input_tokens": reply.cache_write_tokens or None,
            "gen_ai.usage.reasoning.output_tokens": reply.reasoning_tokens or None,
        }
    return _known(attributes)


def _known(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}


def _type_of(error: BaseException | None) -> str:
    return "_OTHER" if error is None else type(first_error(error)).__name__


def _fail(span: Span, error_type: str) -> None:
    from opentelemetry.trace import StatusCode

    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR)
