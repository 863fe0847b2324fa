"""A 3×3 convolution in half the multiplications: Winograd's F(4, 3) along each row.

Four outputs need six inputs. Six mixtures of those, each convolved down the columns with its own mixture of the
kernel's three columns, can be mixed back into the four. Rows are left alone, so a result does not depend on the strip
that it falls in. Rounding grows a few times, which float32 can afford and the half-width formats cannot.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 4
# Below this the mixing costs more than it saves.
FEWEST_CHANNELS = 128
# Its many short steps do not spread over threads as one long convolution does.
MOST_THREADS = 8
# Groups convolved at once: enough to repay the laying out of the weights, and few enough to stay in cache.
GROUPS_AT_ONCE = 4096

# The kernel as a polynomial at 0, ±1, ±2 and infinity, over the denominators of Lagrange's interpolation.
_KERNEL_MIXTURES = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)


def add_convolution(window: Tensor, weight: Tensor, bias: Tensor | None, onto: Tensor) -> Tensor:
    """Add to `onto` what `Convolution` gives. All are channels-last, and the width is a multiple of `GROUP`."""
    # Mixed at each call, since kept they would double the model's size.
    columns = weight.permute(3, 0, 2, 1)
    mixed = (weight.new_tensor(_KERNEL_MIXTURES) @ columns.flatten(1)).unflatten(1, columns.shape[1:])
    kernels = [kernel[:, :, None].permute(0, 3, 1, 2) for kernel in mixed]
    biases = (None, bias, None, None, None, None)  # The second product goes once into each output.
    step = max(1, GROUPS_AT_ONCE * GROUP // window.shape[3])
    for top in range(0, onto.shape[2], step):
        products = list(map(F.conv2d, _mixtures(window[:, :, top : top + step + 2]), kernels, biases))
        _add_unmixed(products, onto[:, :, top : top + step])
    return onto


def _mixtures(rows: Tensor) -> list[Tensor]:
    """A group's six inputs are its own four, the last of the group before and the first of the next."""
    a, b, c, d = (rows[..., phase::GROUP] for phase in range(GROUP))
    even, odd = d - b, c - a
    first, last = even.sub(b, alpha=4), odd.mul(-4).sub_(c)
    first[..., 1:].add_(d[..., :-1], alpha=4)
    last[..., :-1].add_(a[..., 1:])
    at_two, at_minus_two = even.add(odd, alpha=2), even.sub(odd, alpha=2)
    torch.sub(d, b, alpha=4, out=even)
    torch.sub(c, a, alpha=4, out=odd)
    return [first, even + odd, even.sub_(odd), at_two, at_minus_two, last]


def _add_unmixed(products: list[Tensor], rows: Tensor) -> None:
    first, at_one, at_minus_one, at_two, at_minus_two, last = products
    odd_ones, even_ones = at_one - at_minus_one, at_one.add_(at_minus_one)
    odd_twos, even_twos = torch.sub(at_two, at_minus_two, out=at_minus_one), at_two.add_(at_minus_two)
    rows[..., 0::GROUP].add_(first.add_(even_ones).add_(even_twos))
    rows[..., 3::GROUP].add_(last.add_(odd_ones).add_(odd_twos, alpha=8))
    rows[..., 1::GROUP].add_(odd_ones.add_(odd_twos, alpha=2))
    rows[..., 2::GROUP].add_(even_ones.add_(even_twos, alpha=4))
