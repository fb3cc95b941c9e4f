"""T5: an encoder, and a decoder whose layers pass the encoder's output along beside their own.

`tokens` are the encoder's, with an optional `attention_mask` that is false at their padding. The
decoder reads `decoder_tokens` or, without them, the labels moved one place to the right. The
batch's `positions`, `mask` and `cache` are the decoder's. After the prefill, `tokens`
is empty, [batch, 0], as the cache then holds all that the decoder needs of them.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.config.model import LayerConfig, ModelConfig
from runner.data.sample import DECODER_START
from runner.distributed.initial import Initial
from runner.distributed.mesh import Mesh
from runner.distributed.placement import parameter
from runner.errors import InputError
from runner.models.attention import CrossAttention
from runner.models.blocks import Block, Embedding, Head, Parts
from runner.models.norms import RMSNorm
from runner.nn.batch import IGNORE, Batch
from runner.nn.dropout import Dropout
from runner.nn.layer import weight_count
from runner.pipeline.objective import Readout

Streams = tuple[Tensor, Tensor]  # the decoder's activations, and the encoder's output


class RelativeBias(nn.Module):
    """T5's relative position bias: one value for each head and logarithmic bucket of distance."""

    def __init__(self, config: ModelConfig, mesh: Mesh, *, bidirectional: bool) -> None:
        super().__init__()
        self.mesh, self.relative, self.bidirectional = mesh, config.relative, bidirectional
        shape, initial = (config.relative.buckets, config.heads), Initial(std=config.init_std)
        self.weight = parameter(*shape, initial=initial, split=(1, mesh.tp))

    def forward(self, behind: Tensor, allowed: Tensor | None) -> Tensor:
        """An additive mask, from how far keys are `behind` queries: [batch, queries, keys]."""
        return self.mesh.numerics.map_slices(
            self._mask, self._bucket(behind), allowed, owners=[self]
        )

    def _mask(self, buckets: Tensor, allowed: Tensor | None) -> Tensor:
        bias = F.embedding(buckets, self.weight).movedim(-1, 1)
        return bias if allowed is None else torch.where(allowed, bias, -math.inf)

    def _bucket(self, behind: Tensor) -> Tensor:
        """The `near` distances have a bucket each, and the others share theirs."""
        buckets = self.relative.buckets // 2 if self.bidirectional else self.relative.buckets
        near, distance = buckets // 2, behind.abs()
        growth = (distance.clamp(min=near) / near).log()
        share = growth / math.log(self.relative.max_distance / near)
        far = near + (share * (buckets - near)).long()
        bucket = torch.where(distance < near, distance, far.clamp(max=buckets - 1))
        return bucket.where(behind >= 0, bucket + buckets) if self.bidirectional else bucket


class EncoderBlock(Block):
    def __init__(self, config: LayerConfig, mesh: Mesh, parts: Parts) -> None:
        super().__init__(config, mesh, parts)
        self.position_bias = RelativeBias(config, mesh, bidirectional=True)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if not x.size(1):
            return x
        positions = torch.arange(batch.tokens.size(1), device=x.device)[None]
        mask = self.position_bias(positions[..., None] - positions, _unpadded(batch))
        batch = batch.with_fields(positions=positions, mask=mask)
        batch.cache = None
        return super().forward(x, batch)


class DecoderEmbedding(Embedding):
    """Ends the encoder with its norm, and begins the decoder."""

    begins_decoder = True

    def __init__(self, config: ModelConfig, mesh: Mesh, parts: Parts, shared: Embedding) -> None:
        super().__init__(config, mesh)
        self.tokens.weight = shared.tokens.weight
        self.encoder_norm = parts.norm(config, mesh)

    def forward(self, encoded: Tensor, batch: Batch) -> Streams:  # type: ignore[override]
        return super().forward(_decoder_tokens(batch), batch), self.encoder_norm(encoded)

    def cost(self, length: int) -> float:
        return 0


class DecoderBlock(Block):
    def __init__(self, config: LayerConfig, mesh: Mesh, parts: Parts) -> None:
        super().__init__(config, mesh, parts)
        self.token_share = _token_share(config)
        self.position_bias = RelativeBias(config, mesh, bidirectional=False)
        self.cross_attention_norm = parts.norm(config, mesh)
        self.cross_attention = CrossAttention(config, mesh)
        self.cross_attention_dropout = Dropout(config.dropout, mesh)

    def forward(self, streams: Streams, batch: Batch) -> Streams:  # type: ignore[override]
        x, encoded = streams
        x = x + self.attention_branch(x, self._for_self_attention(batch))
        cross_batch = batch.with_fields(encoded=encoded, mask=_unpadded(batch), documents=None)
        y = self.cross_attention(self.cross_attention_norm(x), cross_batch)
        x = x + self.cross_attention_dropout(y, batch)
        return x + self.mlp_branch(x, batch), encoded

    def cost(self, length: int) -> float:
        of_encoded = 2 * weight_count(self.cross_attention.key)
        everything = super().cost(length)
        return of_encoded + self.token_share * (everything - of_encoded)

    def _for_self_attention(self, batch: Batch) -> Batch:
        batch = batch.with_fields(tokens=_decoder_tokens(batch), documents=None)
        keys = batch.tokens.size(1) if batch.mask is None else batch.mask.size(-1)
        behind = batch.positions[..., None] - torch.arange(keys, device=batch.tokens.device)
        allowed = behind[:, None] >= 0 if batch.mask is None else batch.mask
        return batch.with_fields(mask=self.position_bias(behind, allowed))


class DecoderHead(Head):
    takes_readout = True

    def __init__(self, config: ModelConfig, mesh: Mesh, parts: Parts, shared: Embedding) -> None:
        super().__init__(config, mesh, parts.norm, shared)
        self.scale = _head_scale(config)
        self._cost = _token_share(config) * weight_count(self)

    def forward(self, streams: Streams, batch: Batch, readout: Readout | None = None) -> Tensor:  # type: ignore[override]
        return self._project(self.norm(streams[0]) * self.scale, batch, readout)

    def cost(self, length: int) -> float:
        return self._cost


def encoder_decoder(config: ModelConfig, mesh: Mesh) -> dict[str, nn.Module]:
    parts = Parts(norm=RMSNorm).configured(config)
    embedding = Embedding(config, mesh, std=config.init_std / _head_scale(config))
    encoder = [EncoderBlock(config.for_layer(i), mesh, parts) for i in range(config.layers)]
    decoder = [DecoderBlock(config.for_layer(i), mesh, parts) for i in range(config.decoder_blocks)]
    for blocks in (encoder, decoder):
        for block in blocks:
            block.position_bias.weight = blocks[0].position_bias.weight
    return {
        "embedding": embedding,
        **{f"encoder.{index}": block for index, block in enumerate(encoder)},
        "decoder_embedding": DecoderEmbedding(config, mesh, parts, embedding),
        **{f"decoder.{index}": block for index, block in enumerate(decoder)},
        "head": DecoderHead(config, mesh, parts, embedding),
    }


def _decoder_tokens(batch: Batch) -> Tensor:
    if "decoder_tokens" in batch.fields:
        return batch.fields["decoder_tokens"]
    if batch.labels is None:
        raise InputError("an encoder-decoder model needs decoder_tokens=[batch, sequence]")
    shifted = F.pad(batch.labels[:, :-1], (1, 0), value=DECODER_START)
    return shifted.masked_fill(shifted == IGNORE, DECODER_START)


def _unpadded(batch: Batch) -> Tensor | None:
    mask = batch.fields.get("attention_mask")
    return None if mask is None else mask[:, None, None].bool()


def _head_scale(config: ModelConfig) -> float:
    return config.hidden**-0.5 if config.tied else 1.0


def _token_share(config: ModelConfig) -> float:
    """Decoder tokens per encoder token: the corrupted spans, and a sentinel for each."""
    return config.spans.share * (1 + 1 / config.spans.mean_length)
