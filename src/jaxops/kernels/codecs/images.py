"""The image codecs' ops. As in TensorFlow, most decoders take other formats than their own."""

import contextlib
import re
import struct
from collections.abc import Iterator

import numpy as np

from jaxops.errors import InvalidArgumentError, UnimplementedError
from jaxops.kernels import kernel, require
from jaxops.kernels.array.arguments import require_rank, require_same_shape
from jaxops.kernels.codecs import frames, jpeg, jpeg_header, png
from jaxops.kernels.codecs.wav import CODEC
from jaxops.kernels.strings.elements import one
from jaxops.schema.tensors import object_array

_STARTS = re.compile(
    rb"(?P<JPEG>\xff\xd8\xff)|(?P<PNG>%b)|(?P<GIF>GIF8)|(?P<BMP>BM)|(?P<WebP>RIFF.{4}WEBP)"
    rb"|(?P<JXL>\xff\x0a|\0\0\0\x0cJXL )" % re.escape(png.MAGIC),
    re.DOTALL,
)
_COMMON = ("JPEG", "PNG", "GIF", "WebP")
_UINT8, _PLAIN = np.dtype(np.uint8), jpeg.Options()


@contextlib.contextmanager
def _reading(data: bytes, accepted: tuple[str, ...]) -> Iterator[str]:
    """Yields the format, and reports a damaged file as such."""
    found = _STARTS.match(data)
    kind = found and found.lastgroup
    if not kind or kind not in accepted:
        require(kind != "JXL", "JPEG XL images are not supported", UnimplementedError)
        given = kind or f"bytes that start {data[:12]!r}"
        raise InvalidArgumentError(f"expected {' or '.join(accepted)}, got {given}")
    try:
        yield kind
    except (OSError, SyntaxError, EOFError, ValueError, IndexError, ZeroDivisionError, struct.error) as error:
        raise InvalidArgumentError(f"the {kind} image is damaged or cut short ({error})") from None


def _decoded(
    contents: np.ndarray,
    accepted: tuple[str, ...],
    channels: int,
    dtype: np.dtype = _UINT8,
    animated: bool = True,
    options: jpeg.Options = _PLAIN,
) -> np.ndarray:
    """Frames for a GIF or WebP if `animated`, else one image."""
    require(channels in (0, 1, 3, 4), f"channels = {channels} is none of 0, 1, 3 and 4")
    with _reading(data := one(contents, "contents"), accepted) as kind:
        if kind == "JPEG":
            pixels = jpeg.decode(data, channels, options)
        elif kind == "PNG":
            pixels = png.decode(data, channels, wide=dtype != np.uint8)
        elif kind == "BMP":
            pixels = frames.decode_bmp(data, channels)
        elif kind == "GIF":
            require(channels in (0, 3), f"a GIF cannot be decoded to {channels} channels")
            pixels = frames.decode_gif(data, not animated)
        else:
            require(dtype == np.uint8, f"a WebP image cannot be decoded to {dtype}")
            pixels = frames.decode_webp(data, channels, not animated)
    if dtype.kind == "f":
        pixels = pixels * np.float32(1 / np.iinfo(pixels.dtype).max)
    elif dtype != pixels.dtype:
        pixels = pixels.astype(dtype) << 8
    return pixels if animated or pixels.ndim == 3 else pixels[0]


def _still(pixels: np.ndarray) -> np.ndarray:
    require(
        pixels.ndim == 3 or len(pixels) == 1, "the image is animated; DecodeGif and DecodeImage read such"
    )
    return pixels.reshape(pixels.shape[-3:])


@kernel("DecodeImage", host=CODEC)
def decode_image(
    contents: np.ndarray, *, channels: int, dtype: np.dtype, expand_animations: bool
) -> np.ndarray:
    return _decoded(contents, (*_COMMON, "BMP"), channels, dtype, expand_animations)


@kernel("DecodePng", host=CODEC)
def decode_png(contents: np.ndarray, *, channels: int, dtype: np.dtype) -> np.ndarray:
    return _still(_decoded(contents, _COMMON, channels, dtype))


@kernel("DecodeGif", host=CODEC)
def decode_gif(contents: np.ndarray) -> np.ndarray:
    pixels = _decoded(contents, _COMMON, 3)
    return pixels if pixels.ndim == 4 else pixels[None]


@kernel("DecodeBmp", host=CODEC)
def decode_bmp(contents: np.ndarray, *, channels: int) -> np.ndarray:
    return _decoded(contents, ("BMP",), channels)


@kernel("DecodeWebP", host=CODEC)
def decode_webp(contents: np.ndarray, *, channels: int) -> np.ndarray:
    return _decoded(contents, ("WebP", "JPEG", "PNG"), channels)


@kernel("DecodeJpeg", "DecodeAndCropJpeg", host=CODEC)
def decode_jpeg(
    contents: np.ndarray,
    crop_window: np.ndarray | None = None,
    *,
    channels: int,
    ratio: int,
    fancy_upscaling: bool,
    try_recover_truncated: bool,
    acceptable_fraction: float,
    dct_method: str,
) -> np.ndarray:
    known = dct_method in ("", "INTEGER_FAST", "INTEGER_ACCURATE")
    require(known, f"dct_method = {dct_method!r} is none of '', INTEGER_FAST and INTEGER_ACCURATE")
    accurate, window = dct_method == "INTEGER_ACCURATE", None
    if crop_window is not None:
        require_same_shape(crop_window.shape, [4], "crop_window")
        window = crop_window.tolist()
    options = jpeg.Options(
        ratio, fancy_upscaling, accurate, try_recover_truncated, acceptable_fraction, window
    )
    return _still(_decoded(contents, ("JPEG",) if window else _COMMON, channels, options=options))


@kernel("ExtractJpegShape", host=CODEC)
def extract_jpeg_shape(contents: np.ndarray) -> list[int]:
    with _reading(data := one(contents, "contents"), ("JPEG",)):
        image = jpeg_header.header(data)
    return [image.height, image.width, len(image.sampling)]


@kernel("EncodeJpeg", host=CODEC)
def encode_jpeg(
    image: np.ndarray,
    *,
    format: str,
    quality: int,
    progressive: bool,
    optimize_size: bool,
    chroma_downsampling: bool,
    density_unit: str,
    x_density: int,
    y_density: int,
    xmp_metadata: bytes,
) -> bytes:
    fits = not format or image.shape[2:] == ((3,) if format == "rgb" else (1,))
    require(fits, f"an image of shape {list(image.shape)} is not {format}")
    density = 1 if density_unit == "in" else 2, x_density, y_density
    return jpeg.encode(image, quality, progressive, optimize_size, chroma_downsampling, density, xmp_metadata)


@kernel("EncodeJpegVariableQuality", host=CODEC)
def encode_jpeg_at_quality(images: np.ndarray, quality: np.ndarray) -> bytes:
    return jpeg.encode(images, one(quality, "quality"))


@kernel("EncodePng", host=CODEC)
def encode_png(image: np.ndarray, *, compression: int) -> np.ndarray:
    require_rank(image, "image", 3)
    require(image.size, f"an image of shape {list(image.shape)} is empty")
    batch = image.shape[:-3]
    return object_array((png.encode(image[at], compression) for at in np.ndindex(batch)), batch)
