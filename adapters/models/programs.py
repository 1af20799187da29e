"""Provides models that are programs: `command/` for any, and `claude-code/` and `codex/`.

Each request starts the program once, with no shell, in a new empty folder. The prompt goes to its
standard input or into a file, and never onto its command line, where others could see it and where
it could be read as a flag. When a request ends or is cancelled, so does all that it started.

A coding CLI is an agent, and the rows that it is shown are other people's text. So the two that
are built in are offered no tool, and are kept from acting on anything that a prompt mentions. They
use the user's login and never an API key, which another role may need and which would be billed.
"""

from __future__ import annotations

import abc
import contextlib
import itertools
import json
import math
import os
import re
import shlex
import shutil
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import attrs
import trio

from flashevolve._util.diagnostics import announce_unused, redacted
from flashevolve._util.processes import CommandResult, describe_exit
from flashevolve.adapters.models.http.adjustments import adjusted
from flashevolve.adapters.models.http.bodies import parts_of
from flashevolve.adapters.sandbox.scripts import ScratchFolder, run_supervised
from flashevolve.backend import Message, Reply, Request
from flashevolve.errors import ConfigError, ModelError, ModelUnavailable, RequestRefused
from flashevolve.models.failures import Failure, classify
from flashevolve.models.model import secrets_in
from flashevolve.models.usage import field, usage_in
from flashevolve.usercode import CallCancelled
from flashevolve.values import Json

_MOST_OUTPUT = 4 << 20  # bytes
_QUOTED = 800  # characters, from the end of what it printed
_NOT_STARTED = (126, 127)  # exit statuses
_NEEDS_THE_USER = re.compile(
    r"not logged in|/login|(usage|session|weekly) limit reached|(hit|reached) your .{0,20}limit"
    r"|(unknown|unexpected|unrecognized) (option|argument)",
    re.IGNORECASE,
)
_HTTP_STATUS = re.compile(r"\b(?:status|HTTP|API Error|Error code):? ([45]\d\d)\b", re.IGNORECASE)
_NO_INSTRUCTIONS = "Reply to the message."  # in place of an agent's own, which are about coding


class _Invocation(NamedTuple):
    """The arguments and standard input of one start of a program."""

    arguments: Sequence[str]
    input: str


class _ProgramBackend(abc.ABC):
    """Starts a program for each request, and takes what it prints for the reply."""

    ignores_max_tokens = True
    default_concurrency = 4  # each is a process, and a subscription allows few at once
    passes_caps = "a program cannot be told how much it may spend on a reply"

    def __init__(self, program: str) -> None:
        self._program, self._has_warned = program, False
        self.endpoint = f"program {program}"

    async def open(self) -> None:
        self._path()

    async def aclose(self) -> None:
        return None

    async def complete(self, request: Request) -> Reply:
        self._warn_of_settings(request)
        messages = adjusted(request, {"schema"}).messages
        no_limit = trio.CapacityLimiter(math.inf)  # the gate has one
        ended = await trio.to_thread.run_sync(self._run, messages, limiter=no_limit)
        if len(ended.stdout.encode()) > _MOST_OUTPUT:
            raise RequestRefused(f"{self._program} printed over {_MOST_OUTPUT >> 20} MB")
        return self._reply(ended)

    @abc.abstractmethod
    def _invocation(self, messages: Sequence[Message], scratch: Path) -> _Invocation:
        """Say how to start the program. Any file that it needs is written in `scratch`."""

    def _variables(self) -> Mapping[str, str]:
        return dict(os.environ)

    def _reply(self, ended: CommandResult) -> Reply:
        if ended.status:
            raise self._error(ended, "" if ended.stderr.strip() else ended.stdout)
        if text := ended.stdout.strip():
            return Reply(text)
        return Reply("", note=f"{self._program} printed nothing.{_stderr(ended)}")

    def _run(self, messages: Sequence[Message]) -> CommandResult:
        with contextlib.closing(ScratchFolder()) as scratch:
            (empty := scratch.path / "empty").mkdir()
            invocation = self._invocation(messages, scratch.path)
            try:
                return run_supervised(
                    [self._path(), *invocation.arguments],
                    invocation.input.encode(errors="replace"),
                    folder=empty,
                    variables={**self._variables(), "PWD": str(empty)},
                    mounts=None,
                    seconds=math.inf,
                    keep=2 * _MOST_OUTPUT,
                    cancelled=_TaskCancelled(),
                )
            except CallCancelled:
                trio.from_thread.check_cancelled()
                raise

    def _path(self) -> str:
        if (found := shutil.which(os.path.expanduser(self._program))) is None:  # noqa: PTH111
            raise ModelUnavailable(
                f"there is no program {self._program!r} to run. Install it, or check PATH."
            )
        return str(Path(found).absolute())

    def _error(self, ended: CommandResult, said: str, status: int = 0) -> ModelError:
        """Return the error for a failed start. `said` is its own account, if it gave one."""
        how = describe_exit(ended.status) if ended.status else "gave no reply"
        said = redacted(said).strip()[-_QUOTED:]
        summary = f"{self._program} {how}{said and ': '}{said.rstrip('.')}.{_stderr(ended)}"
        # Earlier lines may repeat the prompt, whose words say nothing about the failure.
        cause = said or "\n".join(ended.stderr.strip().splitlines()[-2:])
        if ended.status in _NOT_STARTED or _NEEDS_THE_USER.search(cause):
            return ModelUnavailable(summary)
        if found := _HTTP_STATUS.search(cause):
            status = status or int(found[1])
        return classify(Failure(status, cause), summary, key=f"log in to {self._program}")

    def _warn_of_settings(self, request: Request) -> None:
        """Name the settings that only a user makes. A stage may set a temperature of 0."""
        unused = [*(request.extra or ()), *(["temperature"] if request.temperature else [])]
        unused += [] if request.thinking is None else ["thinking"]
        if unused and not self._has_warned:
            self._has_warned = True
            announce_unused(f"{self._program} cannot be sent {', '.join(unused)}; going on without")


class _TaskCancelled(threading.Event):
    """Is set once the trio task that started this thread has been cancelled."""

    def is_set(self) -> bool:
        try:
            trio.from_thread.check_cancelled()
        except trio.Cancelled:
            return True
        return False


def _stderr(ended: CommandResult) -> str:
    text = redacted(ended.stderr).strip()[-_QUOTED:]
    return text and f" Its stderr ends: {text}"


def _as_one_text(messages: Sequence[Message]) -> str:
    """Join the messages. They are labelled only in a conversation, which needs it to be read."""
    if all(message["role"] != "assistant" for message in messages):
        return "\n\n".join(map(_text_of, messages))
    turns = (f"{message['role'].capitalize()}: {_text_of(message)}" for message in messages)
    return "\n\n".join([*turns, "Assistant:"])


def _text_of(message: Message) -> str:
    parts = parts_of(message)
    if not all("text" in part for part in parts):
        raise RequestRefused("a program takes no images; choose another model", cause="unsupported")
    return "\n".join(part["text"] for part in parts)


class CommandBackend(_ProgramBackend):
    """Runs a command line, which is split into words as a shell would, and never expanded."""

    def __init__(self, name: str) -> None:
        try:
            words = shlex.split(name)
        except ValueError as error:
            raise ConfigError(f"cannot split the model's command into words: {error}") from None
        if not words:
            raise ConfigError("give the command after command/, as in 'command/python model.py'")
        if any(_is_a_secret(word, before) for before, word in itertools.pairwise(["", *words])):
            raise ConfigError(
                "a model's command is logged, and this one seems to hold a credential. Give it "
                "to the program in an environment variable."
            )
        if operator := next((word for word in words if word in ("|", "<", ">", "&&")), None):
            raise ConfigError(
                f"no shell runs a model's command, so {operator} would not work. Use a script."
            )
        super().__init__(words[0])
        self._arguments, self.endpoint = words[1:], f"program {shlex.join(words)}"

    def unconfined(self) -> Sequence[str]:
        return [f"the command `{shlex.join([self._program, *self._arguments])}`, as a model"]

    def _invocation(self, messages: Sequence[Message], scratch: Path) -> _Invocation:
        return _Invocation(list(map(_from_any_folder, self._arguments)), _as_one_text(messages))


def _is_a_secret(word: str, before: str) -> bool:
    name, equals, value = word.partition("=")
    if not equals:
        name, value = before if before.startswith("-") else "", word
    is_a_value = not (value.startswith("-") or os.path.exists(value))  # noqa: PTH110
    return redacted(word) != word or (is_a_value and bool(secrets_in(name.lstrip("-"), value)))


def _from_any_folder(word: str) -> str:
    """Make a word absolute if it names a file, since the program starts in another folder."""
    return os.path.abspath(word) if os.path.isfile(word) else word  # noqa: PTH100, PTH113


def _instructions_and_rest(messages: Sequence[Message]) -> tuple[str, str]:
    system = [each for each in messages if each["role"] in ("system", "developer")]
    rest = [each for each in messages if each not in system]
    instructions, text = _as_one_text(system), _as_one_text(rest)
    if not text.strip():  # neither program takes an empty message
        instructions, text = "", instructions
    return instructions if instructions.strip() else _NO_INSTRUCTIONS, text


def _without(*names: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in names}


def _json_lines(output: str) -> Iterator[Json]:
    for line in output.split("\n"):
        with contextlib.suppress(ValueError):
            yield json.loads(line)


class ClaudeCodeBackend(_ProgramBackend):
    """Asks a model through Claude Code."""

    _FLAGS = (
        "--print",
        "--output-format=json",
        "--tools=",
        "--restricted",
        "--safe-mode",
        "--strict-mcp-config",
        "--disable-slash-commands",
        "--no-session-persistence",
    )

    def __init__(self, name: str) -> None:
        super().__init__("claude")
        self._name = name

    def _invocation(self, messages: Sequence[Message], scratch: Path) -> _Invocation:
        instructions, text = _instructions_and_rest(messages)
        (file := scratch / "instructions").write_bytes(instructions.encode(errors="replace"))
        if text.lstrip().startswith("/"):  # it would carry out "/clear", and ask no model
            text = f"User: {text}"
        own = f"--model={self._name}", f"--system-prompt-file={file}"
        return _Invocation([*self._FLAGS, *own], text)

    def _variables(self) -> Mapping[str, str]:
        return {
            **_without("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_BASE_URL"),
            "CLAUDE_CODE_DISABLE_ATTACHMENTS": "1",  # or "@path" would send that file
            "CLAUDE_CODE_MAX_RETRIES": "0",
        }

    def _reply(self, ended: CommandResult) -> Reply:
        results = (each for each in _json_lines(ended.stdout) if field(each, "type") == "result")
        result: Json = next(results, {})
        text, status = result.get("result"), result.get("api_error_status")
        counted, stopped = usage_in(result), result.get("stop_reason")
        if stopped == "refusal":
            return attrs.evolve(counted, finish="refusal", note=str(text))
        if ended.status or result.get("is_error") or not isinstance(text, str):
            said = text if isinstance(text, str) else ended.stdout
            raise self._error(ended, said, status if isinstance(status, int) else 0)
        is_cut_off = stopped == "max_tokens"
        return attrs.evolve(counted, text=text, finish="length" if is_cut_off else "stop")


class CodexBackend(_ProgramBackend):
    """Asks a model through Codex.

    No flag turns off the tools that its catalog gives a model, so it gets a catalog with none.
    """

    _FLAGS = (
        "exec",
        "--json",
        "--sandbox=read-only",
        "--skip-git-repo-check",
        "--ephemeral",
        "--ignore-user-config",
        "--ignore-rules",
    )
    _FEATURES_OFF = (
        "apps", "browser_use", "computer_use", "daemon_auto_start", "goals", "hooks",
        "image_generation", "multi_agent", "plugins", "shell_snapshot", "shell_tool", "sleep_tool",
        "unbounded_connection_retries", "view_image",
    )  # fmt: skip
    _SETTINGS = (
        *(f"features.{name}=false" for name in _FEATURES_OFF),
        "agents.enabled=false",
        "analytics.enabled=false",
        "approval_policy=never",
        "include_environment_context=false",
        "include_permissions_instructions=false",
        "project_doc_max_bytes=0",
        "skills.bundled.enabled=false",
        "skills.include_instructions=false",
        "tools.experimental_request_user_input.enabled=false",
        "tools.update_plan.enabled=false",
        "web_search=disabled",
    )

    def __init__(self, name: str) -> None:
        super().__init__("codex")
        self._name = name

    def _invocation(self, messages: Sequence[Message], scratch: Path) -> _Invocation:
        instructions, text = _instructions_and_rest(messages)
        entry = {
            "slug": self._name,
            "display_name": self._name,
            "base_instructions": instructions,
            "shell_type": "disabled",
            "experimental_supported_tools": [],
            # It requires the rest, which have no bearing on one reply.
            "priority": 1,
            "support_verbosity": False,
            "supported_in_api": True,
            "supported_reasoning_levels": [],
            "truncation_policy": {"mode": "tokens", "limit": 10_000},
            "visibility": "list",
        }
        catalog = json.dumps({"models": [entry]}, ensure_ascii=False)
        (file := scratch / "catalog.json").write_bytes(catalog.encode(errors="replace"))
        settings = (f"--config={each}" for each in (*self._SETTINGS, f"model_catalog_json={file}"))
        return _Invocation([*self._FLAGS, f"--model={self._name}", *settings], text)

    def _variables(self) -> Mapping[str, str]:
        return _without("CODEX_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL")

    def _reply(self, ended: CommandResult) -> Reply:
        text, problem = "", ""
        usage: Json = None
        for event in _json_lines(ended.stdout):
            match event:
                case {"item": {"type": "agent_message", "text": str(text)}}:
                    pass
                case {"type": "turn.failed", "error": {"message": str(problem)}}:
                    pass
                case {"type": "turn.completed", "usage": dict(usage)}:
                    pass
        if ended.status or usage is None:
            raise self._error(ended, problem)
        return Reply(
            text,
            prompt_tokens=usage.get("input_tokens", 0),
            completion_tokens=usage.get("output_tokens", 0),
            cached_tokens=usage.get("cached_input_tokens", 0),
            cache_write_tokens=usage.get("cache_write_input_tokens", 0),
            reasoning_tokens=usage.get("reasoning_output_tokens", 0),
        )
