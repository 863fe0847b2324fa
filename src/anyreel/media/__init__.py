"""Read images, write frames as video or image files, and read back the settings stored in them."""

from anyreel.media.files import check_writable, write_text_atomically
from anyreel.media.images import ImageSource, crop_to, read_image
from anyreel.media.metadata import read_metadata
from anyreel.media.output import OutputPlan, OutputWriter, plan_output
from anyreel.media.scratch import scratch_file
from anyreel.media.store import FrameStore

__all__ = [
    "FrameStore",
    "ImageSource",
    "OutputPlan",
    "OutputWriter",
    "check_writable",
    "crop_to",
    "plan_output",
    "read_image",
    "read_metadata",
    "scratch_file",
    "write_text_atomically",
]
