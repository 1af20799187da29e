"""OpenTelemetry spans, as the SDK's in-memory exporter receives them."""

import subprocess
import sys

import attrs
import pytest
import quiz
import trio
from loopback import completion, serve
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

import flashevolve as fe
from flashevolve.errors import RunFailed, TransientError
from flashevolve.runtime.spans import spans_if_wanted

KEY, PRIVATE = "sk-private-0123456789abcdef", "a private sentence"


@pytest.fixture
def exporter(monkeypatch):
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)  # it can be set only once
    return exporter


def named(exporter, start):
    return [span for span in exporter.get_finished_spans() if span.name.startswith(start)]


def tokens_in(exporter):
    names = "gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens"
    return sum(x.attributes.get(name, 0) for x in exporter.get_finished_spans() for name in names)


def assert_nothing_private(exporter):
    everything = "".join(span.to_json() for span in exporter.get_finished_spans())
    assert KEY not in everything
    assert PRIVATE not in everything


def ask_in_a_metric(row):
    with trace.get_tracer("application").start_as_current_span("metric"):
        return fe.ModelHandle("task")(f"{PRIVATE} {row}")


def raise_in_a_metric(row):
    raise ValueError(PRIVATE)


@attrs.frozen(kw_only=True)
class Ask(fe.Workflow):
    rows: int = 3
    metric: object = None

    def stages(self):
        return [fe.Stage(self.validate, cost=self.rows)]

    async def validate(self, ctx, item):
        for row in range(self.rows):
            if self.metric:
                await ctx.call(self.metric, row, metric_call=True)
            else:
                await ctx.complete("task", f"{PRIVATE} {row}", metric_call=True)
        return fe.Commit({0: 1.0})


def job(model, **fields):
    workflow = Ask(seed={"prompt": PRIVATE}, **fields)
    return fe.Job(workflow, {"task": model}, budget=fe.Budget(metric_calls=workflow.rows))


def hosted(server, **settings):
    return fe.Model("openai/m", options={"base_url": server.url, "api_key": KEY}, **settings)


@attrs.define
class Slow:
    """Answers in a second, but never a request that ends with `poison`."""

    poison: str = "none"
    answered: int = 0
    endpoint = "slow"

    async def open(self): ...

    async def aclose(self): ...

    async def complete(self, request):
        await trio.sleep(1)
        if request.messages[-1]["content"].endswith(self.poison):
            raise TransientError(PRIVATE)
        self.answered += 1
        return fe.Reply(PRIVATE, prompt_tokens=7, completion_tokens=3)


def test_spans_nest_under_the_applications_and_follow_the_conventions(exporter):
    body = completion(PRIVATE)
    body["usage"]["prompt_tokens_details"] = {"cached_tokens": 4}
    with serve(lambda _: (200, body)) as server:
        model = hosted(server, temperature=0.5, max_tokens=99, price=(1, 2))
        with trace.get_tracer("application").start_as_current_span("request") as outer:
            result = fe.run(job(model))
    [run], [stage], calls = (named(exporter, x) for x in ("invoke_workflow Ask", "stage", "chat"))
    assert run.parent == outer.get_span_context()
    assert (stage.name, stage.parent) == ("stage validate", run.context)
    assert [(x.name, x.kind, x.parent) for x in calls] == [
        ("chat m", SpanKind.CLIENT, stage.context)
    ] * 3
    assert dict(calls[0].attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "m",
        "gen_ai.request.max_tokens": 99,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 7,
        "gen_ai.usage.output_tokens": 3,
        "gen_ai.usage.cache_read.input_tokens": 4,
        "server.address": "127.0.0.1",
        "server.port": server.port,
        "flashevolve.role": "task",
        "flashevolve.retries": 0,
        "flashevolve.cost": pytest.approx(result.cost / 3),
        "flashevolve.run.id": run.attributes["flashevolve.run.id"],
    }
    assert run.attributes["gen_ai.workflow.name"] == "Ask"
    assert run.attributes["flashevolve.run.stop_reason"] == result.stop_reason
    assert_nothing_private(exporter)


def test_each_run_of_a_host_is_in_its_callers_trace(exporter):
    callers = {}
    with fe.Host() as host:
        for _ in range(2):
            with trace.get_tracer("application").start_as_current_span("request") as outer:
                callers[outer.get_span_context().trace_id] = host.start(quiz.job())
        for trace_id, run in callers.items():
            paid = run.wait().model_calls
            assert sum(x.context.trace_id == trace_id for x in named(exporter, "chat")) == paid > 0
    assert tokens_in(exporter) == 0  # a function reports none, and estimates are left out


def test_a_metrics_own_spans_and_requests_are_under_its_stage(exporter):
    with serve(lambda _: (200, completion("Hi"))) as server:
        fe.run(job(hosted(server), metric=ask_in_a_metric))
    [stage] = named(exporter, "stage")
    inner = [*named(exporter, "metric"), *named(exporter, "chat")]
    assert [span.parent for span in inner] == [stage.context] * 6


async def test_a_call_from_the_log_is_not_shown_as_paid_again(exporter, nursery, autojump_clock):
    run = await fe.start(nursery, job(model := Slow(), rows=10))
    await trio.sleep(4.5)
    run.cancel()
    await run.wait()
    await run.resume()
    result = await run.wait()
    assert tokens_in(exporter) == result.tokens == 10 * model.answered == 100
    calls, runs = named(exporter, "chat"), named(exporter, "invoke_workflow")
    assert [n for n, x in enumerate(calls) if x.attributes.get("flashevolve.cancelled")] == [4]
    assert named(exporter, "stage")[-1].attributes["flashevolve.calls_from_log"] == 4
    names = "resumed", "metric_calls"
    assert [[x.attributes[f"flashevolve.run.{name}"] for name in names] for x in runs] == [
        [False, 4],
        [True, 6],
    ]


def test_a_replay_and_a_finished_run_show_no_call(exporter, tmp_path):
    fe.run(quiz.job(run_dir=tmp_path))
    exporter.clear()
    fe.replay(tmp_path)
    assert not exporter.get_finished_spans()
    fe.run(quiz.job(run_dir=tmp_path))
    assert not named(exporter, "chat")


async def test_a_probe_is_on_the_bill(exporter, nursery, autojump_clock):
    run = await fe.start(nursery, job(model := Slow(poison="2")))
    with pytest.raises(RunFailed):
        await run.wait()
    assert tokens_in(exporter) == run.result().tokens == 10 * model.answered > 20
    assert_nothing_private(exporter)


@pytest.mark.parametrize(
    ("status", "error_type"), [(401, "ModelUnavailable"), (413, "RequestRefused.too_long")]
)
def test_an_error_has_its_type_and_not_its_message(status, error_type, exporter):
    said = {"error": {"message": f"{PRIVATE} {KEY}"}}
    with serve(lambda _: (status, said)) as server, pytest.raises(RunFailed):
        fe.run(job(hosted(server)))
    [call], [run] = named(exporter, "chat"), named(exporter, "invoke_workflow")
    assert call.attributes["error.type"] == error_type
    assert call.status.status_code is run.status.status_code is StatusCode.ERROR
    assert_nothing_private(exporter)


def test_a_stage_that_fails_is_an_error(exporter):
    with pytest.raises(RunFailed):
        fe.run(job(Slow(), metric=raise_in_a_metric))
    assert named(exporter, "stage")[0].attributes["error.type"] == "ValueError"
    assert_nothing_private(exporter)


def test_with_no_provider_nothing_is_traced(monkeypatch):
    monkeypatch.setattr(trace, "get_tracer_provider", trace.ProxyTracerProvider)
    assert spans_if_wanted() is None


def test_a_run_does_not_import_the_library():
    script = (
        "import sys, flashevolve.testing.simulation as kit, flashevolve as fe;"
        "assert fe.run(kit.toy_job(metric_calls=20)).model_calls;"
        "assert 'opentelemetry' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
