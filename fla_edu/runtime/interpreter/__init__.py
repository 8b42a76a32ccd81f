"""Run `@triton.jit` kernels on CPU tensors, for the length of a `with` block.

Triton's own switch, `TRITON_INTERPRET`, is read at import and holds for the whole process. This package does the same
job reversibly, through Triton's private API. It is tested with Triton 3.6 to 3.9.

- `patches` switches the interpreter on, and corrects it where it differs from a GPU.
- `fast` makes it quicker and changes no result. `FLA_EDU_FAST_INTERPRETER=0` turns that off.
- `watch` reports each memory access.
- `gluon` runs Gluon's kernels too, with `teams` and `shared`, and finds their races and deadlocks.

Each module says when its pieces can be removed.
"""

from fla_edu.runtime.interpreter.patches import Launch, interpreting, logged
from fla_edu.runtime.interpreter.watch import Access, ambiguities, as_given, watching

__all__ = ["Access", "Launch", "ambiguities", "as_given", "interpreting", "logged", "watching"]
