"""PNG encoding."""

import io

from PIL.Image import Image


def encode_png(image: Image) -> bytes:
    image.save(file := io.BytesIO(), "PNG", compress_level=3)
    return file.getvalue()
