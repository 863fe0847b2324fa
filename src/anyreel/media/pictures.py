"""png, jpg and gif, through Pillow."""

import io
import logging
import struct
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

from PIL import GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin

from anyreel.media.frames import Pixels

logger = logging.getLogger(__name__)

_JPEG_SEGMENT_BYTES = 65533
# Browsers show a frame of less than 2/100 s for 1/10 s.
_FASTEST_GIF = Fraction(50)
_PALETTE_SAMPLE_SIDE = 256


class _StillEncoder:
    def __init__(self, path: Path, fps: Fraction, comment: str) -> None:
        self._path = path
        self._comment = comment

    def finish(self) -> None:
        """`add` has written the whole file."""

    def close(self) -> None:
        """No file stays open."""


class PngEncoder(_StillEncoder):
    def add(self, frame: Pixels) -> None:
        info = PngImagePlugin.PngInfo()
        info.add_itxt("Comment", self._comment)
        Image.fromarray(frame).save(self._path, "PNG", pnginfo=info)


class JpegEncoder(_StillEncoder):
    def add(self, frame: Pixels) -> None:
        buffer = io.BytesIO()
        Image.fromarray(frame).save(buffer, "JPEG", quality=95, subsampling="4:4:4")
        jpeg = buffer.getvalue()
        # Pillow writes one comment segment, too small for a long prompt. Ours follow the JFIF header.
        header_end = 4 + int.from_bytes(jpeg[4:6], "big")
        comment = self._comment.encode()
        pieces = [comment[at : at + _JPEG_SEGMENT_BYTES] for at in range(0, len(comment), _JPEG_SEGMENT_BYTES)]
        segments = b"".join(b"\xff\xfe" + struct.pack(">H", len(piece) + 2) + piece for piece in pieces)
        self._path.write_bytes(jpeg[:header_end] + segments + jpeg[header_end:])


class GifEncoder:
    """Writes each frame as it comes, with its own palette. `Image.save` would hold the whole clip in memory."""

    def __init__(self, path: Path, fps: Fraction, comment: str) -> None:
        if fps > _FASTEST_GIF:
            logger.warning("A gif cannot play at %g frames a second: it will play at %s", fps, _FASTEST_GIF)
        self._fps = min(fps, _FASTEST_GIF)
        self._comment = comment
        self._count = 0
        self._file = path.open("wb")

    def add(self, frame: Pixels) -> None:
        picture = _with_palette(Image.fromarray(frame))
        if self._count == 0:
            header, _ = GifImagePlugin.getheader(picture.copy(), info={"loop": 0, "comment": self._comment.encode()})
            self._file.writelines(header)
        # Delays are whole hundredths of a second. Rounding the clock, not each delay, keeps the clip's length.
        start, end = (round(100 * count / self._fps) for count in (self._count, self._count + 1))
        self._file.writelines(GifImagePlugin.getdata(picture, duration=10 * (end - start), include_color_table=True))
        self._count += 1

    def finish(self) -> None:
        self._file.write(b";")
        self._file.close()

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()


def _with_palette(picture: Image.Image) -> Image.Image:
    if picture.getcolors(256) is not None:
        return picture.quantize()
    # Median cut is slow, and a sample finds much the same colours. Pillow dithers only to a given palette.
    sample = picture.copy()
    sample.thumbnail((_PALETTE_SAMPLE_SIDE, _PALETTE_SAMPLE_SIDE), Image.Resampling.NEAREST, reducing_gap=None)
    return picture.quantize(palette=sample.quantize(), dither=Image.Dither.FLOYDSTEINBERG)


def read_png_comment(path: Path) -> str:
    with PngImagePlugin.PngImageFile(path) as picture:
        return str(picture.info.get("Comment", ""))


def read_jpeg_comment(path: Path) -> str:
    with JpegImagePlugin.JpegImageFile(path) as picture:
        return b"".join(content for marker, content in picture.applist if marker == "COM").decode()


def read_gif_comment(path: Path) -> str:
    with GifImagePlugin.GifImageFile(path) as picture:
        return bytes(picture.info.get("comment", b"")).decode()
