"""`fla_edu.recurrence`: from one token's step, written in PyTorch, to a call of a kernel. Lesson 21.

Read `symbols.py`, which runs the step without a state; `lowering.py`, which finds the kernel for what that noted down;
and `recurrence.py`, which calls it. `loop.py` runs the same step on a real state, and `explanation.py` describes it.
`shortcut.py` only saves time on the host.
"""

from fla_edu.steps.recurrence import Recurrence, recurrence
from fla_edu.steps.symbols import StepError

__all__ = ["Recurrence", "StepError", "recurrence"]
