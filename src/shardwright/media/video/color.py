"""Converts a video frame's colors to the 8-bit RGB that a player shows on an ordinary screen."""

import enum
import functools

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc, VideoReformatter

from shardwright.errors import UnsupportedInputError


class _Matrix(enum.IntEnum):
    """The color matrices of ITU-T H.273 that can be read, under the numbers that frames carry."""

    RGB = 0
    BT709 = 1
    UNSPECIFIED = 2
    RESERVED = 3
    FCC = 4
    BT470BG = 5
    BT601 = 6
    SMPTE240M = 7
    YCGCO = 8
    BT2020 = 9
    BT2020_CONSTANT_LUMINANCE = 10


_READABLE_MATRICES = frozenset(_Matrix)
_OTHER_MATRICES = {
    10: "BT.2020 with constant luminance, in HDR",
    11: "SMPTE 2085",
    12: "chroma-derived",
    13: "chroma-derived, with constant luminance",
    14: "ICtCp",
    15: "IPT-C2",
    16: "YCgCo-Re",
    17: "YCgCo-Ro",
}
_HDR_CURVES = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
_HD_LONG_SIDE, _SD_SHORT_SIDE = 1280, 576

_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
# These turn linear RGB of other primaries into that of BT.709.
_FROM_BT2020 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
_FROM_DISPLAY_P3 = np.array(
    [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]], np.float32
)
_WHITE_NITS = 203  # ITU-R BT.2408 gives a white page this brightness in HDR.
_PQ_PEAK_NITS, _HLG_PEAK_NITS = 10_000, 1000
_KNEE = 0.5  # Light below this fraction of white is shown unchanged.
_SCREEN_GAMMA = 2.4


def check(frame: av.VideoFrame) -> None:
    """Raises UnsupportedInputError if `to_rgb` cannot convert the frame."""
    matrix, is_hdr = frame.colorspace, frame.color_trc in _HDR_CURVES
    if matrix not in _READABLE_MATRICES or (matrix == _Matrix.BT2020_CONSTANT_LUMINANCE and is_hdr):
        name = _OTHER_MATRICES.get(matrix, f"number {matrix}")
        raise UnsupportedInputError(f"unsupported color matrix ({name}); convert it to BT.709")


def to_rgb(frame: av.VideoFrame, width: int, height: int, scaler: VideoReformatter) -> np.ndarray:
    """Returns uint8 of [height, width, 3].

    Args:
      frame: a decoded frame. Its tag of the color matrix may be changed.
      width: the width to scale it to.
      height: the height to scale it to.
      scaler: one for the whole video, since it keeps its tables from frame to frame.
    """
    check(frame)
    scaled = functools.partial(
        scaler.reformat, frame, width, height, interpolation="BICUBIC", threads=1
    )
    matrix, is_hdr = frame.colorspace, frame.color_trc in _HDR_CURVES
    if matrix in (_Matrix.UNSPECIFIED, _Matrix.RESERVED):
        frame.colorspace = _usual_matrix(frame)
    if matrix in (_Matrix.YCGCO, _Matrix.BT2020_CONSTANT_LUMINANCE):
        # FFmpeg's scaler refuses these two, so it only scales the planes, under another tag.
        frame.colorspace = _Matrix.BT709
        planes = scaled("yuv444p16le", dst_color_range=ColorRange.MPEG).to_ndarray()
        frame.colorspace = matrix
        signal = _from_planes(planes, matrix)
    elif is_hdr:
        signal = scaled("rgb48le").to_ndarray() / np.float32(0xFFFF)
    else:
        return scaled("rgb24").to_ndarray()
    if is_hdr:
        signal = _tone_mapped(signal, frame.color_trc, frame.color_primaries)
    return (255 * signal + 0.5).astype(np.uint8)


def _usual_matrix(frame: av.VideoFrame) -> _Matrix:
    """Players take a video with no tag to follow the standard for its size."""
    if frame.color_trc in _HDR_CURVES and frame.color_primaries != ColorPrimaries.BT709:
        return _Matrix.BT2020
    short_side, long_side = sorted((frame.width, frame.height))
    is_hd = long_side >= _HD_LONG_SIDE or short_side > _SD_SHORT_SIDE
    return _Matrix.BT709 if is_hd else _Matrix.BT601


def _from_planes(planes: np.ndarray, matrix: int) -> np.ndarray:
    """Returns RGB in [0, 1], given [height, width, 3] of 16 bits in the limited range."""
    levels = np.moveaxis(planes, -1, 0) / np.float32(256)
    luma = (levels[0] - 16) / 219
    if matrix == _Matrix.YCGCO:
        green, orange = (levels[1:] - 128) / 219
        channels = luma - green + orange, luma + green, luma - green - orange
        return np.dstack(channels).clip(0, 1)
    # The factors are those of ITU-R BT.2020, table 4.
    blue_difference, red_difference = (levels[1:] - 128) / 224
    blue = luma + blue_difference * np.where(blue_difference < 0, 1.9404, 1.5816)
    red = luma + red_difference * np.where(red_difference < 0, 1.7184, 0.9936)
    of_red, of_green, of_blue = _BT2020_LUMINANCE
    light = (_sdr_light(luma) - of_red * _sdr_light(red) - of_blue * _sdr_light(blue)) / of_green
    green = np.where(light < 0.018, 4.5 * light, 1.099 * light.clip(0) ** 0.45 - 0.099)
    return np.dstack([red, green, blue]).clip(0, 1)


def _sdr_light(signal: np.ndarray) -> np.ndarray:
    return np.where(signal < 0.081, signal / 4.5, ((signal.clip(0) + 0.099) / 1.099) ** (1 / 0.45))


def _tone_mapped(signal: np.ndarray, curve: int, primaries: int) -> np.ndarray:
    """Turns HDR's RGB into BT.709's. Both are in [0, 1].

    The curve is fixed, so a frame is the same whichever others are decoded. FFmpeg's scaler can
    also do this, but it first takes seconds to fill a table, and would do so for every clip.
    """
    nits = _pq_nits(signal) if curve == ColorTrc.SMPTE2084 else _hlg_nits(signal)
    light = nits / _WHITE_NITS
    if primaries != ColorPrimaries.BT709:
        is_p3 = primaries in (ColorPrimaries.SMPTE431, ColorPrimaries.SMPTE432)
        light = (light @ (_FROM_DISPLAY_P3 if is_p3 else _FROM_BT2020).T).clip(0)
    # Highlights approach white. All channels shrink as the brightest does, which keeps the hue.
    red, green, blue = np.moveaxis(light, -1, 0)
    brightest = np.maximum(np.maximum(red, green), blue).clip(_KNEE)
    excess = (brightest - _KNEE) / (1 - _KNEE)
    shown = _KNEE + (1 - _KNEE) * excess / (1 + excess)
    return (light * (shown / brightest)[..., None]) ** (1 / _SCREEN_GAMMA)


def _pq_nits(signal: np.ndarray) -> np.ndarray:
    """The formula is that of ITU-R BT.2100, table 4."""
    root = signal ** (1 / 78.84375)
    ratio = (root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)
    return _PQ_PEAK_NITS * ratio ** (1 / 0.1593017578125)


def _hlg_nits(signal: np.ndarray) -> np.ndarray:
    """The formula is that of ITU-R BT.2100, table 5."""
    highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, highlights)
    return _HLG_PEAK_NITS * scene * ((scene @ _BT2020_LUMINANCE) ** 0.2)[..., None]
