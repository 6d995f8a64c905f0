"""`explain`: the inputs of one layer, and the values and formula of each step."""
