"""Provides `GEPA`, in place of `dspy.GEPA`."""

try:
    from flashevolve.adapters.dspy.optimizer import GEPA
except ImportError as error:
    if (error.name or "").partition(".")[0] not in ("dspy", "gepa"):
        raise
    raise ImportError(
        f"this needs DSPy 3.5: pip install 'flashevolve[dspy]' ({error})", name=error.name
    ) from None

__all__ = ["GEPA"]
