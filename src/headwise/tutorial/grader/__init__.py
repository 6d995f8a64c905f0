"""`check`: runs a learner's function or module, and names its mistake."""
