"""The file formats, by extension."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Protocol

from anyreel.media import pictures, video
from anyreel.media.frames import Pixels


class Encoder(Protocol):
    """Writes one file."""

    def add(self, frame: Pixels) -> None:
        """Take the next [height, width, 3] frame, keeping no reference to it."""

    def finish(self) -> None:
        """Complete the file."""

    def close(self) -> None:
        """Release the file, complete or not. Safe to repeat."""


@dataclass(frozen=True)
class Format:
    # Arguments: the file, the frame rate, the comment.
    encoder: Callable[[Path, Fraction, str], Encoder]
    read_comment: Callable[[Path], str]
    longest_side: int
    is_still: bool = False
    ffmpeg_encoder: str | None = None


def _video(codec: video.Codec) -> Format:
    return Format(
        partial(video.VideoEncoder, codec),
        partial(video.read_comment, codec),
        longest_side=16384,
        ffmpeg_encoder=codec.encoder,
    )


_JPEG = Format(pictures.JpegEncoder, pictures.read_jpeg_comment, longest_side=65500, is_still=True)

FORMATS = {
    ".mp4": _video(video.H264),
    ".webm": _video(video.VP9),
    ".gif": Format(pictures.GifEncoder, pictures.read_gif_comment, longest_side=65535),
    ".png": Format(pictures.PngEncoder, pictures.read_png_comment, longest_side=2**31 - 1, is_still=True),
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
}
