"""Replaces an observation's images by the encoder's vector, in training and in play."""

from collections.abc import Sequence

import torch
from torch import Tensor

from loopdt.models.encoder import ImageEncoder
from loopdt.policy.pixels import Pixels
from loopdt.specs.arrays import Array, Batch
from loopdt.specs.images import dimensions


def encode_windows(pixels: Pixels, encoder: ImageEncoder, batch: Batch) -> Batch:
    """From windows whose observations begin `frame_stack - 1` steps early."""
    earlier, device = encoder.frame_stack - 1, batch.observations.device
    numbers, images = pixels.split(batch.observations, 2)
    reduced = torch.is_autocast_enabled(device.type)
    frames = pixels(images, torch.get_autocast_dtype(device.type) if reduced else torch.float32)
    unborn = batch.timesteps[:, :1] + torch.arange(-earlier, 0, device=device) < 0
    for each in frames:
        each[:, :earlier].masked_fill_(unborn[..., None, None, None], 0)
    return batch._replace(observations=torch.cat([numbers[:, earlier:], encoder(frames)], -1))


def encode_newest(
    pixels: Pixels, encoder: ImageEncoder, images: Sequence[Tensor], earlier: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """(episodes, width) vectors, and the scaled frames to give as `earlier` at the next step."""
    pairs = zip(earlier, pixels(images), strict=True)
    stacks = [torch.cat([old, new[:, None]], 1) for old, new in pairs]
    return encoder(stacks)[:, 0], [each[:, 1:] for each in stacks]


def earlier_shapes(pixels: Pixels, encoder: ImageEncoder) -> list[tuple[int, ...]]:
    """Of the frames that one episode keeps. Before its first step they are zeros."""
    return [(encoder.frame_stack - 1, *dimensions(part.shape)) for part in pixels.layout.images]


class Sight:
    """The last few frames of episodes in play. Each step is encoded once, as it comes."""

    def __init__(self, pixels: Pixels, encoder: ImageEncoder, episodes: int) -> None:
        self.pixels, self.encoder = pixels, encoder
        shapes = earlier_shapes(pixels, encoder)
        self.earlier = [pixels.mean.new_zeros(episodes, *shape) for shape in shapes]
        self._rows = pixels.mean.new_zeros(0, dtype=torch.int64)
        self._later: list[Tensor] = []

    def see(self, running: Array, observations: Array) -> Array:
        """Each running episode's numbers, followed by its images' vector."""
        device = self.pixels.mean.device
        rows = self._rows = torch.tensor(running, device=device)
        numbers, images = self.pixels.split(torch.tensor(observations, device=device), 1)
        earlier = [each.index_select(0, rows) for each in self.earlier]
        vectors, self._later = encode_newest(self.pixels, self.encoder, images, earlier)
        return torch.cat([numbers, vectors], 1).numpy(force=True)

    def commit_frames(self) -> None:
        """Pushes the frames of the last call to `see` onto their episodes' stacks."""
        for stack, frames in zip(self.earlier, self._later, strict=True):
            stack.index_copy_(0, self._rows, frames)
