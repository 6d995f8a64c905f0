"""Attention for transformers models that compute it themselves, with a position term."""
