"""mp4 and webm, through PyAV."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, Interpolation, VideoReformatter

from anyreel.media.frames import Pixels

logger = logging.getLogger(__name__)

_BT709_MATRIX = 1  # FFmpeg's AVCOL_SPC_BT709
_CHROMA_FILTER = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INP


@dataclass(frozen=True)
class Codec:
    container: str
    container_options: Mapping[str, str]
    encoder: str
    encoder_options: Mapping[str, str]
    needs_even_sides: bool


# A clip costs far more to generate than to store, so both rate factors are near visually lossless.
H264 = Codec("mp4", {"movflags": "+faststart"}, "libx264", {"crf": "16"}, needs_even_sides=True)
VP9 = Codec("webm", {}, "libvpx-vp9", {"crf": "16", "b": "0", "cpu-used": "3", "row-mt": "1"}, needs_even_sides=False)


def has_encoder(name: str) -> bool:
    try:
        av.Codec(name, "w")
    except ValueError:
        return False
    return True


class VideoEncoder:
    def __init__(self, codec: Codec, path: Path, fps: Fraction, comment: str) -> None:
        self._codec = codec
        self._count = 0
        self._reformatter = VideoReformatter()
        self._container = av.open(str(path), "w", codec.container, container_options=dict(codec.container_options))
        self._container.metadata["comment"] = comment
        stream = self._container.add_stream(codec.encoder, rate=fps, options=dict(codec.encoder_options))
        assert isinstance(stream, av.VideoStream)
        self._stream = stream
        context = stream.codec_context
        context.pix_fmt = "yuv420p"
        context.colorspace = _BT709_MATRIX
        context.color_primaries = ColorPrimaries.BT709
        context.color_trc = ColorTrc.BT709
        context.color_range = ColorRange.MPEG

    def add(self, frame: Pixels) -> None:
        height, width, _ = frame.shape
        if self._codec.needs_even_sides and (height % 2 or width % 2):
            frame = np.pad(frame, [(0, height % 2), (0, width % 2), (0, 0)], mode="edge")
            if self._count == 0:
                logger.warning(
                    "H.264 needs even sides: the edge of the %d×%d frames is repeated to make %d×%d. "
                    "webm and png keep the size.",
                    *(width, height, frame.shape[1], frame.shape[0]),
                )
        if self._count == 0:
            self._stream.height, self._stream.width, _ = frame.shape
        # Left to itself the encoder would convert with BT.601, whatever the stream is tagged as.
        picture = self._reformatter.reformat(
            av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24"),
            format="yuv420p",
            dst_colorspace=Colorspace.ITU709,
            src_color_range=ColorRange.JPEG,
            dst_color_range=ColorRange.MPEG,
            interpolation=_CHROMA_FILTER,
        )
        picture.pts = self._count
        self._container.mux(self._stream.encode(picture))
        self._count += 1

    def finish(self) -> None:
        self._container.mux(self._stream.encode(None))
        self._container.close()

    def close(self) -> None:
        with suppress(av.FFmpegError):
            self._container.close()


def read_comment(codec: Codec, path: Path) -> str:
    with path.open("rb") as file, av.open(file, "r", codec.container) as container:
        # Matroska stores tag names in capitals.
        return {name.lower(): value for name, value in container.metadata.items()}.get("comment", "")
