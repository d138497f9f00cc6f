"""Gives each lane its own group's word of a pixel, where narrow groups share a vector."""

from ckiree.dialects import simd
from ckiree.dialects.dtypes import I32
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Int, Value, minimum, round_up, value_of
from ckiree.lowering.schedules.cpu.views import View


def can_permute(view: View) -> bool:
    """Whether one load takes just the words of a bundle, and one instruction spreads any of them."""
    multiplier, words = view.multiplier, view.side_by_side * view.words("c", view.c)
    has_instruction = multiplier.target.vector_bytes in simd.PERMUTATIONS and multiplier.word.bits == I32.bits
    return has_instruction and multiplier.lanes % words == 0 and view.c > 1 < view.side_by_side


def word_of(view: View, pixel: Pointer, word: Int) -> Value:
    """What the lanes multiply at a word of their groups' channels. Unless it `can_permute`, it may read past them."""
    lanes, words = view.multiplier.lanes, view.words("c", view.c)
    if not can_permute(view):
        count = round_up((view.side_by_side - 1) * words + 1, lanes) if view.side_by_side > 1 or view.as_dots else 1
        return spread(view, (pixel + word).load(count, aligned=1))
    # A load that starts at the word would cross a line, and LLVM takes two instructions for most static shuffles.
    bundle = pixel.load(view.side_by_side * words, aligned=1).bitcast(I32)
    bundle = simd.shuffle(bundle, bundle, [lane if lane < bundle.lanes else -1 for lane in range(lanes)])
    picks = minimum(simd.lane_numbers(lanes) // view.k, view.side_by_side - 1) * words + value_of(word).resize(I32)
    return simd.permuted(bundle, picks).bitcast(pixel.dtype)


def spread(view: View, words: Value) -> Value:
    """Each group's first word."""
    if view.side_by_side == 1 or view.k == view.c == 1:
        return words
    members = (min(lane // view.k, view.side_by_side - 1) for lane in range(view.multiplier.lanes))
    return simd.shuffle(words, words, [member * view.words("c", view.c) for member in members])
