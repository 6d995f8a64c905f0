"""Runs a model's whole transformer blocks, each as one plan, for inference on the CPU."""
