"""Llama: rotary positions and RMSNorm. `conf/model/llama.yaml` adds SwiGLU and drops the biases."""

from torch import nn

from runner.config.model import ModelConfig
from runner.models.attention import RotaryAttention
from runner.models.blocks import Embedding, Parts, decoder
from runner.models.norms import RMSNorm
from runner.parallel.mesh import Mesh


def llama(config: ModelConfig, mesh: Mesh) -> dict[str, nn.Module]:
    return decoder(config, mesh, Embedding(config, mesh), Parts(RotaryAttention, norm=RMSNorm))
