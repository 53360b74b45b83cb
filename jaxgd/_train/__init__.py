"""`train`: minibatch descent. Other folders import only the names that are exported here."""

from jaxgd._train.call import train
from jaxgd._train.checkpoint.folder import CheckpointFolder
from jaxgd._train.checkpoint.identity import differing_facts
from jaxgd._train.checkpoint.restore import restore
from jaxgd._train.data.table import is_stream, table_of
from jaxgd._train.devices.checksums import Checksum
from jaxgd._train.devices.lockstep import Lockstep
from jaxgd._train.devices.shard import shard
from jaxgd._train.mean_loss import mean_loss

__all__ = [
    "CheckpointFolder",
    "Checksum",
    "Lockstep",
    "differing_facts",
    "is_stream",
    "mean_loss",
    "restore",
    "shard",
    "table_of",
    "train",
]
