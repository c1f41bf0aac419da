"""Stage 5: answers found by running the checker many times, such as fixes."""
