"""Runs model-written code in a confined process. The caller supplies the guest program."""

from flashevolve.adapters.sandbox.bubblewrap import GuestFailed, NoSandbox
from flashevolve.adapters.sandbox.process import Guest, Process, ProcessLimits

__all__ = ["Guest", "GuestFailed", "NoSandbox", "Process", "ProcessLimits"]
