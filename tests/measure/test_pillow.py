import io
import pickle

import numpy as np
import pytest

from pipestats.measure import count_nonfinite
from tests.measure.helpers import CLEAN, NAN, refusal, scan, size

Image = pytest.importorskip("PIL.Image")


def reopened(image, file_format):
    file = io.BytesIO()
    image.save(file, file_format)
    return Image.open(file)


@pytest.mark.parametrize(
    "mode", ["1", "L", "P", "LA", "RGB", "RGBA", "CMYK", "YCbCr", "I", "I;16", "I;16B", "F"]
)
def test_the_payload_is_the_raw_pixels(mode):
    image = Image.new(mode, (10, 10))
    assert size(image) == len(image.tobytes())
    assert scan(image) == CLEAN


def test_a_lazy_image_stays_lazy():
    image = reopened(Image.new("RGB", (512, 512)), "JPEG")
    element = {"image": image}
    assert (size(element), scan(element)) == (786_432, CLEAN)
    cause = "PIL.JpegImagePlugin.JpegImageFile"
    assert refusal(element, "pickle") == refusal(element, "arrow") == cause
    assert image.tile

    image.load()
    assert size(element, "pickle") == len(pickle.dumps(element, 5))
    assert size(element, "arrow") > 786_432


def test_a_float_image_is_scanned_once_decoded():
    pixels = np.zeros((600, 500), "f4")
    pixels[599, 3] = NAN
    image = reopened(Image.fromarray(pixels), "TIFF")
    assert count_nonfinite(image).unscanned == "PIL.TiffImagePlugin.TiffImageFile"
    assert image.tile
    image.load()
    assert scan(image) == (1, 0, 0, "[599, 3]")
