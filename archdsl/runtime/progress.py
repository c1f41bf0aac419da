"""The progress bar of work that is usually short."""

from functools import partial

from tqdm.auto import tqdm

progress_bar = partial(tqdm, delay=2, leave=False, disable=None)
"""It appears only on a terminal, after two seconds, and leaves no trace."""
