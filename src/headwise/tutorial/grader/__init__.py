"""`check`: runs a learner's function, and names its mistake."""
