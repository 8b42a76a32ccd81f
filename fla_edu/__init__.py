"""A workbook of linear attention, and its kernels."""

from fla_edu import distributed, experiments, layers, ops
from fla_edu.integrations import patch_fla, patch_transformers
from fla_edu.ops.engine.hopper.choice import why_portable
from fla_edu.steps import Recurrence, StepError, recurrence

__all__ = [
    "Recurrence", "StepError", "distributed", "experiments", "layers", "ops", "patch_fla", "patch_transformers",
    "recurrence", "why_portable",
]
__version__ = "0.1.0"
