"""Gets weights into a plan's shardings, and out again. `docs/checkpoints.md` is the manual.

statements ─► _rules ─► _mapping ─► _transfer ◄─► _formats
"""

from ._mapping.pieces import Cast, Permute, Piece, Reshape
from ._mapping.remapping import Remapping
from ._mapping.shards import Shard
from ._problems import CheckpointError
from ._transfer.dry_run import DryRun, dry_run
from ._transfer.initialize import initialize
from ._transfer.load import describe, load
from ._transfer.save import save
from ._transfer.trees import abstract

__all__ = [
    "Cast",
    "CheckpointError",
    "DryRun",
    "Permute",
    "Piece",
    "Remapping",
    "Reshape",
    "Shard",
    "abstract",
    "describe",
    "dry_run",
    "initialize",
    "load",
    "save",
]
