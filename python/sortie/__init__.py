"""Sortie runs one program across many processes and devices."""

from sortie._errors import Error, InputError, PeerFailure, RunError, Stopped
from sortie._native import __version__

__all__ = ["Error", "InputError", "PeerFailure", "RunError", "Stopped", "__version__"]
