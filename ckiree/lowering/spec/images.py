"""Operands of a GEMM that are images, with the geometry that lets hardware load them."""

from dataclasses import KW_ONLY

from ckiree.lowering.spec.expressions import Load, Node, Operand, Poly, node


@node
class Sweep(Node):
    """Along one axis of an image of `size`, tap t of window w is at `first` + w * `step` + t * `tap_step`."""

    _: KW_ONLY
    size: Poly
    stride: Poly  # In memory.
    windows: Poly
    step: int
    taps: Poly
    tap_step: int
    first: Poly
    reach: int  # No window is longer, and the outermost ones begin no further from the image's ends.

    @property
    def lowest(self) -> Poly:
        """The place of the first window's lowest tap."""
        return self.first + (self.taps - 1) * min(self.tap_step, 0)


@node
class Windows(Operand):
    """The name `pixel` counts images and then windows, and `patch` counts taps and then a group's channels."""

    _: KW_ONLY
    pixel: Poly
    patch: Poly
    origin: Load  # The first channel of the first image.
    images: Poly
    image_stride: Poly
    sweeps: tuple[Sweep, ...]
    channels: int
    first_channel: Poly
    all_channels: int  # Up to the end of the last group.


@node
class Planes(Operand):
    """A row for each channel. The depth runs through each image's `pixels`, and on through zeros up to `padded`."""

    _: KW_ONLY
    origin: Load
    channel_stride: Poly
    pixels: Poly
    padded: Poly
    images: Poly
    image_stride: Poly
