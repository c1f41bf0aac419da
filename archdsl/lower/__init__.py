"""Stage 6: a checked net to Python source.

The net is evaluated and wired once more, with a `Sym` for each parameter, which keeps
parameters as arguments, repeats as loops and conditions as `if`. Wherever that cannot
work, something raises `Undecided`; the parameters or loop that it names are then fixed,
and the whole is tried again. With everything fixed this is the checker's own run, so
every net that passes the checker has source.
"""

from archdsl.lower.source import Generated, generate

__all__ = ["Generated", "generate"]
