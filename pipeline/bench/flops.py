"""The FLOPs that one sample needs in theory. What is masked out, padded or recomputed is not counted."""

from collections.abc import Callable
from typing import NamedTuple

from torch.utils.flop_counter import FlopCounterMode

from ...models.context import Block, Context
from ...models.critics.discriminator import PROJECTION
from ...models.grid import Grid
from ...models.networks.transformer import Size
from ...models.schedule import Schedule
from .workload import Workload


class Pass(NamedTuple):
    weights: int  # in linear layers
    attention: int

    @property
    def total(self) -> int:
        return self.weights + self.attention


def forward(size: Size, grid: Grid, blocks: tuple[Block, ...], context: Context) -> Pass:
    width, tokens = size.width, grid.patch_tokens
    per_token = size.depth * (3 * width + _after_attention(width)) + width + 2 * grid.token_channels
    per_block = size.depth * 6 * width  # the time embedding is shared by the whole batch
    pairs = int(context.mask(blocks).sum())
    return Pass(2 * width * len(blocks) * (tokens * per_token + per_block), 4 * size.depth * width * pairs * tokens**2)


def sampling(size: Size, grid: Grid, schedule: Schedule, context: Context) -> int:
    """Blocks that take no step need only their keys and values from the last layer."""
    blocks, width, tokens = context.blocks(schedule), size.width, grid.patch_tokens
    context_only = context.mask(blocks)[[index for index, block in enumerate(blocks) if not block.moves]]
    saved = 2 * width * len(context_only) * tokens * (_after_attention(width) + grid.token_channels)
    return forward(size, grid, blocks, context).total - saved - 4 * width * int(context_only.sum()) * tokens**2


def _after_attention(width: int) -> int:
    """A layer's weights in the attention's output and the MLP, over its width."""
    return width + 3 * int(8 * width / 3)


def student(work: Workload) -> int:
    return sampling(work.size, work.grid, *work.student_design)


def teacher(work: Workload) -> int:
    return 2 * sampling(work.size, work.grid, *work.teacher_design)


def regression(work: Workload) -> int:
    return 3 * student(work)


def adversarial(work: Workload) -> int:
    """Regression and the student's rollout, each with its backward pass; then the teacher's features and the heads."""
    width, grid = work.size.width, work.grid
    features = forward(work.size, grid, tuple(Block(patch, 0, True) for patch in range(grid.patches)), Context())
    layer = 2 * work.size.depth * grid.side**2 * width
    heads, first = layer * (10 * width + PROJECTION), layer * width
    # Real and generated images go forward. The heads learn from both, and the student from the generated ones.
    return 2 * regression(work) + 3 * features.total + features.attention + 7 * heads - 2 * first


def counted(run: Callable[[], object]) -> int:
    """The FLOPs of a call by torch's own counter, for models that are not ours."""
    with FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()
