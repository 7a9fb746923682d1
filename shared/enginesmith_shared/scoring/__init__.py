"""How close one set of outputs is to another, and how close is close enough.

prepare, the graph check, `explain` and `verify` all score through `Scorer`.
"""

from enginesmith_shared.scoring.records import TOLERANCES, Score, Ties, Tolerance
from enginesmith_shared.scoring.scorer import Scorer, score_outputs

__all__ = ["TOLERANCES", "Score", "Scorer", "Ties", "Tolerance", "score_outputs"]
