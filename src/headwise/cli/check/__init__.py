"""`headwise check`: test a learner's own function or module, and name its mistake."""

from headwise.cli.check.command import check

__all__ = ["check"]
