"""Write frames as video or image files, and read back the settings stored in them."""

from anyreel.media.files import check_writable, write_text_atomically
from anyreel.media.frames import allocate_frames
from anyreel.media.metadata import read_metadata
from anyreel.media.output import OutputPlan, OutputWriter, plan_output

__all__ = [
    "OutputPlan",
    "OutputWriter",
    "allocate_frames",
    "check_writable",
    "plan_output",
    "read_metadata",
    "write_text_atomically",
]
