"""The tile sizes worth timing for a problem, given the device's shared memory."""

from typing import NamedTuple


class Config(NamedTuple):
    queries: int
    warps: int
    stages: int  # of software pipelining


class SharedMemory(NamedTuple):
    size: int  # bytes for one program
    # Hopper's asynchronous matrix instructions read their operands from here, which takes one more stage's room.
    asynchronous: bool = True


class Tiles(NamedTuple):
    channels: int  # the head size, padded
    keys: int  # fixed before tuning, because the keys are packed to it
    configs: tuple[Config, ...]  # the first serves problems too small to tune


# By preference: matrix units want 64 rows for each four warps, and the smaller ones are for large heads in float32.
_CONFIGS = (
    Config(64, 4, 3),
    Config(128, 8, 3),
    Config(64, 4, 2),
    Config(128, 8, 2),
    Config(32, 4, 2),
    Config(32, 4, 1),
    Config(16, 4, 1),
)
_MOST_TIMED = 4  # each costs a compilation of some seconds
_MOST_ACCUMULATED = 128  # float32 values in each thread of a 32-wide warp; more would spill its 255 registers


def choose_tiles(head_dim: int, itemsize: int, memory: SharedMemory) -> Tiles | None:
    """`itemsize` is that of the products' operands: 1 for int8. None if the device has too little shared memory."""
    shortest = 32 if itemsize == 1 else 16  # the least depth of a matrix instruction
    channels = max(shortest, 1 << (head_dim - 1).bit_length())
    keys = 32 if itemsize == 4 else 64  # true float32 has no matrix instructions on most GPUs, and unrolls instead
    while keys >= shortest:
        fitting = [
            config
            for config in _CONFIGS
            if shared_bytes(config, keys, channels, itemsize, memory) <= memory.size
            and _accumulated(config, channels, itemsize) <= _MOST_ACCUMULATED
        ]
        # Narrower tiles of keys are better than going without pipelining.
        if fitting and (fitting[0].stages > 1 or keys == shortest):
            return Tiles(channels, keys, tuple(fitting[:_MOST_TIMED]))
        keys //= 2
    return None


def shared_bytes(config: Config, keys: int, channels: int, itemsize: int, memory: SharedMemory) -> int:
    """An upper bound on what Triton allocates: the queries, their weights, and each stage's k, v, bias and scales."""
    stages = config.stages if memory.asynchronous else max(1, config.stages - 1)
    stage = 2 * keys * channels * itemsize + 4 * keys + 16
    return config.queries * (channels + keys) * itemsize + stages * stage


def _accumulated(config: Config, channels: int, itemsize: int) -> int:
    # int8 holds each tile's integer product beside the running sum, and float32 holds its operands in registers.
    copies = {1: 2, 2: 1, 4: 4}[itemsize]
    return copies * config.queries * channels // (32 * config.warps)
