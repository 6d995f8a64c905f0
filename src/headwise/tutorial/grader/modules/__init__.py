"""Checking a module, or any object, that has matrices of its own."""
