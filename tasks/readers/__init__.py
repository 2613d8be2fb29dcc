"""Reads recordings in the formats that loggers and analysis tools write."""

from tasks.readers.decoding import decode_text, read_text_file
from tasks.readers.files import is_recording, read_signal
from tasks.readers.signal import Signal

__all__ = ["Signal", "decode_text", "is_recording", "read_signal", "read_text_file"]
