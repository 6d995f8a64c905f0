"""Projections, the multi-head layer and whole blocks, each as one plan."""
