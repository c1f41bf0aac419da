"""Stage 6: a checked net to Python source.

The net is evaluated and wired once more with a `Variable` for each parameter, which keeps
parameters as arguments, repeats as loops and conditions as `if`. Where that cannot work,
`ValueNeeded` or `Unwritable` is raised. The parameters behind it are then built in, or the loop
is unrolled, and generation starts again. With everything built in this is the checker's own
run, so every net that passes the checker has source.

The steps become trees of Python's `ast`, which the templates print.
"""

from archdsl.lower.source import Generated, generate

__all__ = ["Generated", "generate"]
