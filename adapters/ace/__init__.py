"""ACE grows a playbook by small edits, with a generator, a reflector and a curator."""

from flashevolve.adapters.ace.api import ACEResult, optimize, prepare
from flashevolve.adapters.ace.playbook import Bullet, Playbook

__all__ = ["ACEResult", "Bullet", "Playbook", "optimize", "prepare"]
