"""Stage 7: everything that needs torch."""
