"""Stage 2: a definition and its arguments to a plan, which says what layers run in what order."""
