"""Renders a clip as a mel spectrogram with its hit highlighted."""

import io

import numpy as np
lazy from PIL import Image, ImageDraw, ImageOps

from streamspot.audio.units import NATS_PER_DB, RATE_HZ
from streamspot.features.frontend import FrontEnd
from streamspot.features.normalization import TO_LOG_MEL
from streamspot.settings import STANDARD_FRAMES
from streamspot.util.arrays import Float32Array

RANGE_DB = 60  # from the darkest to the brightest color
_MIN_PEAK_DB = -90  # keeps silence dark
_WIDTH_PX = 600
_HEIGHT_PX = 150
_MIN_HIGHLIGHT_PX = 8


def compute_bands_db(samples: Float32Array) -> Float32Array:
    """Compute mel band levels in dB, (n_bands, n_frames), with the lowest band first."""
    log_mel = FrontEnd(STANDARD_FRAMES).compute_frames(samples) @ TO_LOG_MEL
    return np.asarray(log_mel.T / NATS_PER_DB, np.float32)


def render_spectrogram(samples: Float32Array, start_s: float, end_s: float) -> bytes:
    """Render a JPEG in which `start_s` to `end_s` is outlined and the rest is dimmed."""
    samples = np.pad(samples, (0, max(RATE_HZ - len(samples), 0)))
    levels_db = compute_bands_db(samples)[::-1]
    peak_db = max(float(levels_db.max()), _MIN_PEAK_DB)
    intensities = np.clip(1 + (levels_db - peak_db) / RANGE_DB, 0, 1)
    gray = Image.fromarray((255 * intensities).astype(np.uint8)).resize((_WIDTH_PX, _HEIGHT_PX))
    colored = ImageOps.colorize(gray, black="#07061c", mid="#b5367a", white="#fdf6b2", midpoint=140)

    fractions = np.clip(np.array([start_s, end_s]) * RATE_HZ / len(samples), 0, 1)
    edges_px = fractions * (_WIDTH_PX - _MIN_HIGHLIGHT_PX)
    box = int(edges_px[0]), 0, int(edges_px.max()) + _MIN_HIGHLIGHT_PX - 1, _HEIGHT_PX - 1
    image = colored.point(lambda value: value * 0.62)
    image.paste(colored.crop(box), box[:2])
    ImageDraw.Draw(image).rectangle(box, outline="white", width=3)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=75)
    return buffer.getvalue()
