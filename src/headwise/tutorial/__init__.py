"""Attention traced step by step, and a learner's own function checked against it."""
