"""What a user's own model, loss or data set may import. `docs/own-model.md` describes each name.

These names are public, and keep working. The rest of the package may change between versions.
"""

from runner.config.model import ModelConfig
from runner.models.attention import Attention, RotaryAttention
from runner.models.blocks import Embedding, Head
from runner.models.mlp import Mlp
from runner.models.norms import LayerNorm, RMSNorm
from runner.parallel.batch import IGNORE, Batch
from runner.parallel.collectives import own_positions
from runner.parallel.dropout import Dropout
from runner.parallel.initial import Initial
from runner.parallel.layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from runner.parallel.mesh import Mesh
from runner.parallel.placement import parameter

__all__ = [
    "IGNORE",
    "Attention",
    "Batch",
    "ColumnParallelLinear",
    "Dropout",
    "Embedding",
    "Head",
    "Initial",
    "LayerNorm",
    "Mesh",
    "Mlp",
    "ModelConfig",
    "RMSNorm",
    "RotaryAttention",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "own_positions",
    "parameter",
]
