"""Runs a command, and ends all that it started when it ends, however they were detached.

In a sandbox this is the first process, so when it exits the kernel kills the rest. It can also
add up the memory of every process and file there, since a resource limit binds each process alone.
Outside one, it adopts the command's orphans and kills them itself.

This is a script, and needs only the standard library.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import signal
import sys
import threading
from collections.abc import Sequence

OVER_MEMORY, OVER_PROCESSES = 124, 125  # exit statuses
MAX_PROCESSES = 256
_NOT_STARTED = 127
_POLL_SECONDS = 0.05
_SET_DUMPABLE, _SET_CHILD_SUBREAPER = 4, 36  # options of prctl
_QUICK = ("status", "RssAnon:", "RssShmem:")  # counts a page once for each fork that shares it
_EXACT = ("smaps_rollup", "Pss_Anon:", "Pss_Shmem:")


def _start(command: list[str], memory: int) -> int:
    """Start the command in a process group of its own, and return its id."""
    if child := os.fork():
        return child
    os.setpgid(0, 0)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, which is inherited
        signal.signal(number, signal.SIG_DFL)
    # RLIMIT_AS would count the address space that runtimes reserve and never use.
    limits = {resource.RLIMIT_DATA: memory} if memory else {}
    for kind, most in {**limits, resource.RLIMIT_CORE: 0}.items():
        with contextlib.suppress(OSError, ValueError):  # a lower limit is in force already
            resource.setrlimit(kind, (most, most))
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(_NOT_STARTED)


def _as_a_shell_would(wait_status: int) -> int:
    status = os.waitstatus_to_exitcode(wait_status)
    return 128 - status if status < 0 else status


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def in_sandbox(command: list[str], memory: int) -> int:
    """Run the command, and return its exit status. A `memory` of 0 sets no limits."""
    _prctl(_SET_DUMPABLE, 0)  # closes our descriptors and memory to the processes inside
    child = _start(command, memory)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # then nothing inside can signal this process
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    while True:
        while (ended := os.waitpid(-1, os.WNOHANG if memory else 0))[0]:
            if ended[0] == child:
                status = _as_a_shell_would(ended[1])
                is_ours = memory and status in (OVER_MEMORY, OVER_PROCESSES)
                return OVER_MEMORY - 1 if is_ours else status
        if len(processes := _processes()) > MAX_PROCESSES:
            return OVER_PROCESSES
        room = memory - _in_files()
        ways = ([_QUICK], [_EXACT, _QUICK])
        if all(sum(_in_process(each, figures) for each in processes) > room for figures in ways):
            return OVER_MEMORY
        signal.sigtimedwait([signal.SIGCHLD], _POLL_SECONDS)


def _processes() -> list[str]:
    return [name for name in os.listdir("/proc") if name.isdigit()]  # noqa: PTH208


def _in_files() -> int:
    folders = map(os.statvfs, ("/tmp", "/dev", "/sandbox"))
    return sum((each.f_blocks - each.f_bfree) * each.f_frsize for each in folders)


def _in_process(process: str, figures: Sequence[Sequence[str]]) -> int:
    """Return its bytes by the first figure that it lets us read."""
    for file, *fields in figures:
        with contextlib.suppress(OSError):
            return sum(_numbers(process, file, *fields)) << 10
    return 0


def _numbers(process: str, file: str, *fields: str) -> list[int]:
    with open(f"/proc/{process}/{file}", encoding="latin-1") as lines:  # noqa: PTH123
        return [int(each[1]) for each in map(str.split, lines) if each and each[0] in fields]


def without_sandbox(command: list[str], memory: int) -> int:
    """Run the command from a fork in another session, which outlasts a kill of this process."""
    watched, held = os.pipe()
    if fork := os.fork():
        return _as_a_shell_would(os.waitpid(fork, 0)[1])
    os.close(held)
    os.setsid()
    _prctl(_SET_CHILD_SUBREAPER, 1)
    child = _start(command, memory)

    def kill_with_parent() -> None:
        os.read(watched, 1)
        _kill(child)

    threading.Thread(target=kill_with_parent, daemon=True).start()
    while (ended := os.wait())[0] != child:
        pass
    _kill(-child)
    with contextlib.suppress(ChildProcessError):  # which says that none is left
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                _kill_children()
                os.wait()
    return _as_a_shell_would(ended[1])


def _kill_children() -> None:
    for process in _processes():
        with contextlib.suppress(OSError):
            if _numbers(process, "status", "PPid:") == [os.getpid()]:
                _kill(int(process))


def _kill(process: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(process, signal.SIGKILL)


def main(isolated: str, memory: str, pipe: str, *command: str) -> int:
    """Write a byte to `pipe` on starting, and hold it open until no process is left."""
    os.set_inheritable(int(pipe), False)
    os.write(int(pipe), b"1")
    return (in_sandbox if isolated == "1" else without_sandbox)(list(command), int(memory))


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))
