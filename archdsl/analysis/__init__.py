"""Stage 4: what a circuit says about a net: its graph, its totals, and whether it holds."""
