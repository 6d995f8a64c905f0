"""A user's `score_mod` or mask function as a small expression graph.

graph.py         the nodes, their text, and `Traced`: a graph with the values that it captured
symbols.py       stand-ins for the score and the indices, which record nodes
operations.py    torch's operations in terms of the graph's primitives
tracer.py        from a Python function to a `Traced`
carriers.py      the tensors that the function is called with, which each carry a symbol
promotion.py     torch's results in dtypes narrower than the graph's
binding.py       a `Traced` checked against one call, and given its indices
evaluator.py     a graph in torch operations, on dense indices
derivatives.py   the graphs of its derivatives

Only graph.py and binding.py can be imported without torch.
"""
