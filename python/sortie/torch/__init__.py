"""Pipelines of ordinary PyTorch modules, which Sortie's carriers drive."""

from sortie.torch._pipeline import Pipeline

__all__ = ["Pipeline"]

Pipeline.__module__ = __name__
