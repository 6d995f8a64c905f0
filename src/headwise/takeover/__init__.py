"""Putting a model's or a whole process's attention on the kernels, and taking it off again."""
