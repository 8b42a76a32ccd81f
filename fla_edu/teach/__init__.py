"""What the lessons use besides the operators: set-up, assertions, figures, source display and the exercise checker."""

from fla_edu.bench.profiles import Version
from fla_edu.teach.accesses import accesses
from fla_edu.teach.audit import contract
from fla_edu.teach.basics import close, same, start
from fla_edu.teach.checker import check
from fla_edu.teach.differences import diff
from fla_edu.teach.errors import KernelError
from fla_edu.teach.figures import curves, heatmaps, planes, regions, trails
from fla_edu.teach.ledgers import ledger, ledgers, time_ledgers
from fla_edu.teach.listing import source
from fla_edu.teach.reference import plain_transformers
from fla_edu.teach.resources import resources
from fla_edu.teach.scores import scores
from fla_edu.teach.sketches import chain, machine
from fla_edu.teach.sliders import slider
from fla_edu.teach.steps import decoding, generation
from fla_edu.teach.timings import race, timings
from fla_edu.teach.traffic import traffic
from fla_edu.teach.tuning import profile, tuning

__all__ = [
    "KernelError", "Version", "accesses", "chain", "check", "close", "contract", "curves", "decoding", "diff",
    "generation", "heatmaps", "ledger", "ledgers", "machine", "plain_transformers", "planes", "profile", "race",
    "regions", "resources", "same", "scores", "slider", "source", "start", "time_ledgers", "timings", "traffic",
    "trails", "tuning",
]
