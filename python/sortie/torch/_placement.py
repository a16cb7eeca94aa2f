from collections.abc import Sequence

from sortie import _native


class Placement:
    """Where each layer runs. A chunk is a run of layers; a stage may have several."""

    def __init__(self, outline: _native.ChainOutline, layers: Sequence[str], rank: int) -> None:
        self.chunks = [layers[first:end] for first, end, _ in outline.chunks]
        self.stage_of = [stage for *_, stage in outline.chunks]
        self.chunk_of = {name: chunk for chunk, names in enumerate(self.chunks) for name in names}
        self.places = outline.places  # by rank: the replica and the stage
        self.replica, self.stage = self.places[rank]
        self.replicas = 1 + max(replica for replica, _ in self.places)
        self.micro_batches = outline.micro_batches
        self.own_chunks = [chunk for chunk, at in enumerate(self.stage_of) if at == self.stage]
        self._ranks = {place: rank for rank, place in enumerate(self.places)}

    def rank_of(self, stage: int, replica: int) -> int:
        return self._ranks[replica, stage]

    def rank_with(self, chunk: int) -> int:
        """In this rank's replica."""
        return self.rank_of(self.stage_of[chunk], self.replica)

    def copies_of(self, stages: Sequence[int]) -> int:
        return self.replicas * len(stages)

    def name_of(self, chunk: int) -> str:
        first, last = self.chunks[chunk][0], self.chunks[chunk][-1]
        return f'layer "{first}"' if first == last else f'layers "{first}" to "{last}"'
