"""TensorBoard event files. One training is one run, which holds its own hyperparameters.

Only TensorBoard's protocol buffers are used: its writer and helpers take longer to import than a short run.
"""

import io
import os
import struct
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL.Image import Image, Quantize
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from qtorch.config.schema import Settings, serialize_settings
from qtorch.config.toml_file import format_toml
from qtorch.reporting.console import escape_control_characters, format_diagnosis, format_summary
from qtorch.reporting.offline_summary import format_offline_summary
from qtorch.storage.run_directory import report_write_errors
from qtorch.types import Point

# HParams opens on the first metrics in alphabetical order, and this tag sorts before an environment's others.
SCORE_TAG, _ESTIMATE_TAG = "evaluation/score", "estimate/policy_value"
EVENT_FILE_PATTERN = "events.out.tfevents.*.qtorch"
_CHARTED_TAGS = (SCORE_TAG, "exploring/return", "greedy/return")  # those that every environment has
_BANDED_TAGS = (*_CHARTED_TAGS, "exact/gap")
_MAX_TEXT_LENGTH = 8000
_CRC_TABLE = list(range(256))
for _ in range(8):
    _CRC_TABLE = [x >> 1 ^ 0x82F63B78 * (x & 1) for x in _CRC_TABLE]  # the reflected Castagnoli polynomial

Hyperparameters = Mapping[str, float | str]


def _escape_text(text: str) -> str:
    """Protocol buffers refuse the lone surrogates that stand for a file name's undecodable bytes."""
    return escape_control_characters(text[:_MAX_TEXT_LENGTH]).encode(errors="replace").decode()


def _list_settings(settings: Settings) -> Hyperparameters:
    values: dict[str, Any] = serialize_settings(settings)
    values.pop("map", None)
    values |= {f"env.{name}": value for name, value in values.pop("env_args", {}).items()}
    return {name: value if type(value) in (int, float) else str(value) for name, value in values.items()}


class EventLog:
    """A run's events. They are buffered in memory until `flush`."""

    def __init__(
        self,
        directory: Path,
        settings: Settings,
        keep: Mapping[str, int] | None = None,
        *,
        first_step: int = 0,
        hyperparameters: Hyperparameters | None = None,
    ) -> None:
        """To resume, pass the file sizes stored with the checkpoint as `keep`, and the step after it.

        Events written after the checkpoint are removed, because the run will write them again.
        """
        self.directory, self._has_bands = directory, settings.seeds > 1
        sizes = _truncate_event_files(directory, keep or {})
        is_empty = not any(sizes.values())
        # TensorBoard reads files in the order of their names, even if the clock was set back.
        names = [path.name.removesuffix(".qtorch") + "1.qtorch" for path in sizes]
        self.path = directory / max([EVENT_FILE_PATTERN.replace("*", f"{time.time():.6f}"), *names])
        self._buffer = bytearray()
        self._add_event(file_version="brain.Event:2")
        if first_step or is_empty:
            # START makes a running TensorBoard discard what it has read from first_step on. It ignores the
            # first START of a run, and the files of format 1 have none.
            for _ in range(2):
                self._add_event(step=0 if is_empty else first_step, session_log={"status": "START"})
        if is_empty:
            self._add_event(summary=_create_hparams_summary(hyperparameters or _list_settings(settings)))
            self.add_text("settings", 0, format_toml(settings))
            if self._has_bands:
                self._add_event(summary=_create_band_layout())

    def _add_event(self, **fields: Any) -> None:
        self._buffer += encode_record(Event(wall_time=time.time(), **fields).SerializeToString())

    def add_scalars(self, points: Mapping[str, Point]) -> None:
        """Add points that share one step."""
        if score := points.get("exact/return") or points.get("greedy/return") or points.get(_ESTIMATE_TAG):
            points = {**points, SCORE_TAG: score}
        summary, step = Summary(), 0
        for tag, (step, mean, deviation) in points.items():  # noqa: B007
            summary.value.add(tag=_escape_text(tag), simple_value=mean)
            if self._has_bands and tag in _BANDED_TAGS:
                summary.value.add(tag=f"spread/{tag}/low", simple_value=mean - deviation)
                summary.value.add(tag=f"spread/{tag}/high", simple_value=mean + deviation)
        self._add_event(step=step, summary=summary)

    def add_text(self, tag: str, step: int, text: str) -> None:
        # Indented lines are a code block, so TensorBoard does not interpret them as Markdown.
        code_block = "\n".join(f"    {line}" for line in _escape_text(text).splitlines()).encode()
        self._add_event(step=step, summary=_create_plugin_summary(tag, "text", tensor=code_block))

    def add_result(self, result: Mapping[str, Any]) -> None:
        """Add a finished training's summary and diagnosis to the Text tab."""
        lines = (format_offline_summary if "data" in result else format_summary)(result)
        self.add_text("summary", result["steps"], "\n".join(lines))
        diagnosis = textwrap.dedent("\n".join(format_diagnosis(result)))
        self.add_text("diagnosis", result["steps"], diagnosis or "No problem was detected.")

    def add_image(self, tag: str, step: int, image: Image) -> None:
        png = io.BytesIO()
        image.quantize(method=Quantize.FASTOCTREE).save(png, "PNG")  # a palette needs a third of the bytes
        encoded = Summary.Image(height=image.height, width=image.width, encoded_image_string=png.getvalue())
        self._add_event(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=encoded)]))

    def flush(self) -> None:
        with report_write_errors(self.path), self.path.open("ab") as file:
            file.write(self._buffer)
        self._buffer.clear()

    def get_file_sizes(self) -> dict[str, int]:
        """Flush, and return each event file's size in bytes."""
        self.flush()
        return {path.name: path.stat().st_size for path in self.directory.glob(EVENT_FILE_PATTERN)}


def _truncate_event_files(directory: Path, sizes: Mapping[str, int]) -> dict[Path, int]:
    """Truncate the event files to `sizes`, and return their new sizes.

    An unlisted file is emptied, because a running TensorBoard stops reading a run whose file disappears.
    """
    new_sizes = {}
    with report_write_errors(directory):
        for path in list(directory.glob(EVENT_FILE_PATTERN)):
            if path.is_symlink():
                path.unlink()
            else:
                new_sizes[path] = min(sizes.get(path.name, 0), path.stat().st_size)
                os.truncate(path, new_sizes[path])
    return new_sizes


def _create_plugin_summary(tag: str, plugin_name: str, metadata: bytes = b"", tensor: bytes = b"") -> Summary:
    summary = Summary()
    value = summary.value.add(tag=tag, tensor={"dtype": "DT_STRING", "string_val": [tensor]})
    value.metadata.plugin_data.plugin_name, value.metadata.plugin_data.content = plugin_name, metadata
    return summary


def _create_hparams_summary(hyperparameters: Hyperparameters) -> Summary:
    """Describe this run only: an experiment summary would fix the columns of every other run.

    Without a group name, TensorBoard identifies the run by its path, which is unique.
    """
    hparams = {
        _escape_text(name): {"string_value": _escape_text(x[:100])}
        if isinstance(x, str)
        else {"number_value": x}
        for name, x in hyperparameters.items()
    }
    data = HParamsPluginData(session_start_info={"start_time_secs": time.time(), "hparams": hparams})
    return _create_plugin_summary("_hparams_/session_start_info", "hparams", data.SerializeToString())


def _create_band_layout() -> Summary:
    """Make the Custom Scalars tab draw each mean inside its band."""
    series = [
        {"value": tag, "lower": f"spread/{tag}/low", "upper": f"spread/{tag}/high"} for tag in _CHARTED_TAGS
    ]
    charts = [{"title": each["value"], "margin": {"series": [each]}} for each in series]
    layout = Layout(category=[{"title": "mean and standard deviation over learners", "chart": charts}])
    content = layout.SerializeToString()
    return _create_plugin_summary("custom_scalars__config__", "custom_scalars", tensor=content)


def _compute_masked_crc32c(data: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[crc & 0xFF ^ byte] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def encode_record(data: bytes) -> bytes:
    """Return the TFRecord framing of one event."""
    header = struct.pack("<Q", len(data))
    return header + _compute_masked_crc32c(header) + data + _compute_masked_crc32c(data)
