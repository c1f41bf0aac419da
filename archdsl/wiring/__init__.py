"""Stage 3: a plan and an input to a circuit, in which every layer has its sizes and its name.

Expansion and shape inference are one pass, because `cin` feeds expansion.
"""
