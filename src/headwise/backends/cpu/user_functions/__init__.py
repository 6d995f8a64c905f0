"""The compiler of users' score and mask functions, from `core.expression`'s graphs to routines.

closures.py         a function at one call, as the struct that kernels get
custom_masks.py     the scan that finds a mask's spans and its empty blocks
function_cache.py   the compiled routines, in memory and on disk
expressions.py      a graph as the LLVM IR of a routine that runs once for each tile
dependence.py       how often each node must be computed
addressing.py       the same for each part of a load's address
primitives.py       the instructions of arithmetic
captured.py         the instructions that read captured values, and add to their gradients
"""
