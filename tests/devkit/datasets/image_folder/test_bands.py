"""Bands, bit depth and orientation of the files in an image folder."""

import io
import pickle
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import tasnir_a2d2 as ta
from devkit.formats import images
from tasnir_a2d2.export.shared import image_file

RGBN = 'bands = ["red", "green", "blue", "nir"]'
NAMES = 'classes = ["a", "b", "c"]'
GREY = {"photometric": "minisblack"}
OLD_PACK = Path(__file__).parents[1] / "pack/version-1-images"


def tiff(*pages, **options):
    """Each page is an array, or an array and further options."""
    with tifffile.TiffWriter(stream := io.BytesIO()) as writer:
        for page in pages:
            values, own = page if isinstance(page, tuple) else (page, {})
            writer.write(values, **options | own)
    return stream.getvalue()


def saved(pixels, kind="PNG", orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][274] = orientation
    image = Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels
    image.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def planes(pixels):
    return pixels.transpose(2, 0, 1)


def wide(pixels, white=65535):
    return np.rint(pixels * (white / 255)).astype(np.uint16)


def describe(folder, settings="", frame="1", **files):
    """Write a frame from arrays, which become PNG, and from the bytes of files."""
    folder.write("dataset.toml", "".join(f'{r} = "{r}/{{id}}.*"\n' for r in files) + settings)
    for role, content in files.items():
        content = saved(content) if isinstance(content, np.ndarray) else content
        ending = {b"\x89": "png", b"\xff": "jpg"}.get(content[:1], "tif")
        folder.write(f"{role}/{frame}.{ending}", content)


def assert_same(actual, expected, atol=0):
    """Compare on the scale of 8 bits."""
    assert actual.dtype in (np.uint8, np.uint16)
    np.testing.assert_allclose(actual / (257 if actual.itemsize == 2 else 1), expected, atol=atol)


def assert_outputs_agree(dataset, out):
    """OpenCV applies orientation tags and Pillow does not, so a file must satisfy both."""
    sample = dataset[0]
    image = sample.image()
    assert sample.size == image.shape[1::-1]
    ta.convert(dataset, out / "pack", to="hdf5", workers=1)
    packed = ta.open(out / "pack")[0]
    for modality in sample.modalities:
        assert np.array_equal(getattr(packed, modality)(), getattr(sample, modality)())
    files = [sample.encoded()]
    if "label" in sample.modalities:
        ta.convert(dataset, out / "export", to="coco", workers=1)
        files.append(next((out / "export/images").rglob("*.*")).read_bytes())
    for content in files:
        flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
        assert np.array_equal(cv2.imdecode(np.frombuffer(content, "u1"), flags)[..., ::-1], image)
        with Image.open(io.BytesIO(content)) as opened:
            assert opened.size == sample.size
            assert opened.getexif().get(274, 1) == 1
            assert "A" not in opened.mode


@pytest.fixture
def four(folder):
    return np.dstack([folder.rgb, folder.nir])


FOUR_BANDS = {
    "alpha": lambda v: tiff(v),
    "associated alpha": lambda v: tiff(v, extrasamples=["assocalpha"]),
    "interleaved": lambda v: tiff(wide(v), planarconfig="contig", compression="lzw", **GREY),
    "planar": lambda v: tiff(planes(wide(v)), planarconfig="separate", tile=(16, 16), **GREY),
    "pages": lambda v: tiff(planes(v), **GREY),
    "rows in pages": lambda v: tiff(v, planarconfig=None, compression="zlib", **GREY),
    "rgb and a page": lambda v: tiff(v[..., :3], v[..., 3]),
    "thumbnail first": lambda v: tiff(v[::4, ::4, :3], *planes(v)),
    "pyramid": lambda v: tiff(v, (v[::2, ::2], {"subfiletype": 1})),
    "preview and mask": lambda v: tiff(
        v, (v[..., :3], {"subfiletype": 1}), (v[..., 0] > 0, {"subfiletype": 4, "photometric": 4})
    ),
    "float": lambda v: tiff(np.float32(v / 255), planarconfig="contig", **GREY),
    "opaque fifth": lambda v: tiff(*planes(v), np.full(v.shape[:2], 255, np.uint8)),
    "opencv": lambda v: cv2.imencode(".tif", v[..., [2, 1, 0, 3]])[1].tobytes(),
    "png": saved,
    "png 16": lambda v: cv2.imencode(".png", wide(v)[..., [2, 1, 0, 3]])[1].tobytes(),
}


@pytest.mark.parametrize("kind", FOUR_BANDS)
def test_four_bands_give_true_rgb_and_once_named_nir(folder, four, kind, capfd):
    describe(folder, image=FOUR_BANDS[kind](four))
    dataset = folder.open()
    assert_same(dataset[0].image(), folder.rgb)
    (unread,) = dataset.unread
    assert RGBN in unread.remedy
    capfd.readouterr()
    describe(folder, RGBN, image=FOUR_BANDS[kind](four))
    dataset = folder.open()
    assert_same(dataset[0].image(), folder.rgb)
    assert_same(dataset[0].nir(), folder.nir)
    assert not dataset.unread
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("save", [tiff, saved])
def test_bands_come_in_any_order_and_case(folder, four, save, tmp_path):
    settings = f'bands = ["NIR", "Blue", "red", "GREEN"]\n{NAMES}'
    describe(folder, settings, image=save(four[..., [3, 2, 0, 1]]), label=folder.ids)
    dataset = folder.open()
    assert_same(dataset[0].image(), folder.rgb)
    assert_same(dataset[0].nir(), folder.nir)
    assert_same(np.array(Image.open(io.BytesIO(dataset[0].encoded("nir")))), folder.nir)
    assert_outputs_agree(dataset, tmp_path)


@pytest.mark.parametrize(
    ("names", "stored", "shown"),
    [
        (["red", "nir"], [0, 3], [0, 0, 0]),
        (["nir", "gray"], [3, 1], [1, 1, 1]),
        (["nir", "red", "green"], [3, 0, 1], [0, 1, 1]),
        (["blue", "green", "red", "nir", "rededge", "pan"], [2, 1, 0, 3, 3, 1], [0, 1, 2]),
    ],
)
def test_missing_colours_and_other_names(folder, four, names, stored, shown, tmp_path):
    pixels = four[..., stored]
    describe(folder, f"bands = {names}", image=pixels if len(names) < 5 else tiff(pixels))
    dataset = folder.open()
    assert_same(dataset[0].image(), four[..., shown])
    assert_same(dataset[0].nir(), folder.nir)
    notes = " ".join(dataset.notes)
    assert ("stands in" in notes) == ("red" in names and "blue" not in names)
    assert ("not read: rededge, pan" in notes) == ("rededge" in names)
    assert_outputs_agree(dataset, tmp_path)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["red", "gren", "blue", "nir"], "'gren', which is not read"),
        (["R", "G", "B", "Near-Infrared"], "'r', which is not read"),
        (["red", "green", "blue", "red"], "red twice"),
        (["nir", "green", "blue", "alpha"], "neither red nor grey"),
        (["red", "green", "blue"], "has 4 bands, not 3"),
        (["red", "green", "blue", "nir", "rededge"], "has 4 bands, not 5"),
        (["nir"], "neither red nor grey"),
    ],
)
def test_a_wrong_list_is_refused_with_one_that_opens(folder, four, names, cause):
    describe(folder, f"bands = {names}", image=four)
    message = folder.error()
    assert cause in message
    assert folder.follow(message)[0].image().shape == folder.rgb.shape


@pytest.mark.parametrize("bands", [[0, 3], [0, 1, 2, 3, 0], [0, 1, 2, 3, 0, 1, 2]])
def test_bands_that_are_not_rgb_need_names(folder, four, bands):
    describe(folder, image=tiff(four[..., bands]))
    message = folder.error()
    assert f"has {len(bands)} bands" in message
    assert_same(folder.follow(message)[0].nir(), folder.nir)


def test_one_suggestion_answers_all_questions(folder, four):
    values = np.float32(four[..., [0, 1, 2, 3, 0]])
    content = tiff(*planes(values), extratags=[(274, "H", 1, 3)])
    describe(folder, NAMES, image=content, label=folder.ids)
    message = folder.error()
    assert all(part in message for part in ("5 bands", "image_white", "EXIF orientation 3"))
    assert_same(folder.follow(message)[0].nir(), folder.nir[::-1, ::-1])


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_opaque_alpha_is_no_data(folder, kind, mode):
    image = Image.fromarray(folder.rgb).convert(mode)
    describe(folder, image=saved(image, kind), nir=saved(image.convert("LA"), kind))
    dataset = folder.open()
    assert not dataset.unread
    assert_same(dataset[0].image(), image.convert("RGB"))
    assert_same(dataset[0].nir(), image.convert("L"))


def test_the_remedy_fits_a_folder_with_nir_files(folder, four):
    describe(folder, image=four, nir=~folder.nir)
    line = 'bands = ["red", "green", "blue", "other"]'
    assert line in folder.open().unread[0].remedy
    describe(folder, line, image=four, nir=~folder.nir)
    assert_same(folder.open()[0].nir(), ~folder.nir)


def test_each_format_is_probed_and_an_odd_file_fails_its_own_frame(folder, four):
    for frame in range(12):
        describe(folder, frame=frame, image=folder.rgb)
    describe(folder, frame="1a", image=tiff(four))
    describe(folder, frame="1b", image=tiff(four[..., :2]))
    dataset = folder.open()
    assert [(u.count, u.example[-6:]) for u in dataset.unread] == [(1, "1a.tif")]
    assert "1b.tif: has 2 bands" in folder.error(lambda ds: ds["all/1b"].image())


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "packbits", "tiff_deflate", "jpeg"])
@pytest.mark.parametrize("mode", ["RGB", "L", "YCbCr", "CMYK", "P", "1"])
def test_tiffs_read_as_in_opencv(folder, compression, mode):
    if compression == "jpeg" and mode in "P1":
        compression = "group4" if mode == "1" else "tiff_lzw"
    image = Image.fromarray(folder.rgb).convert(mode)
    describe(folder, image=(content := saved(image, "TIFF", compression=compression)))
    expected = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]
    assert_same(folder.open()[0].image(), expected)


def test_three_jpeg_bands_without_a_colour_space(folder):
    """GDAL writes these, with neither a JFIF nor an Adobe marker to name the colour space."""
    jpeg = saved(folder.rgb, "JPEG", quality=100, keep_rgb=True)
    frame = jpeg[jpeg.index(b"\xff\xdb") :]
    for old, new in (b"R\x11\0G\x11\0B", b"\0\x11\0\1\x11\0\2"), (b"R\0G\0B\0", b"\0\0\1\0\2\0"):
        frame = frame.replace(old, new, 1)
    options = {"shape": (24, 32, 3), "dtype": "u1", "planarconfig": "contig", "rowsperstrip": 24}
    content = tiff(iter([jpeg[:2] + frame]), compression="jpeg", **options, **GREY)
    describe(folder, image=content)
    assert_same(folder.open()[0].image(), folder.rgb, atol=3)


def test_white_at_zero_is_inverted(folder):
    describe(folder, image=tiff(folder.nir, photometric="miniswhite"))
    assert_same(folder.open()[0].image()[..., 0], 255 - folder.nir)


@pytest.mark.parametrize("ending", [".png", ".tif"])
def test_16_bit_colour(folder, ending, tmp_path):
    rgb = folder.rgb.astype(np.uint16) * 256 + 3
    describe(folder, image=(content := cv2.imencode(ending, rgb[..., ::-1])[1].tobytes()))
    assert np.array_equal(folder.open()[0].image(), rgb)
    assert folder.open()[0].encoded() == content
    assert_outputs_agree(folder.open(), tmp_path)


def test_odd_tags_make_no_noise(folder, four):
    odd = [(65000, "s", 0, "private"), (42113, "s", 0, "no number"), (274, "H", 1, 77)]
    describe(folder, RGBN, image=tiff(four, extratags=odd))
    code = f"import tasnir_a2d2 as ta; print(ta.open({str(folder.root)!r})[0].nir().sum())"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == (f"{folder.nir.sum()}\n", "")


@pytest.mark.parametrize("kind", ["pages", "rows in pages", "planar", "opencv", "jpeg"])
def test_a_cut_off_tiff_never_gives_other_pixels(four, kind, caplog):
    whole = FOUR_BANDS.get(kind, lambda v: tiff(v[..., :3], compression="jpeg"))(four)
    expected, errors = images.decode_bands(whole, "x")[0], 0
    for length in range(4, len(whole), len(whole) // 40):
        try:
            assert np.array_equal(images.decode_bands(whole[:length], "x")[0], expected)
        except ta.DataError:
            errors += 1
    assert errors > 35
    assert not caplog.records


@pytest.mark.parametrize(
    ("tags", "limit"),
    [
        ({"ImageWidth": 9000, "ImageLength": 9000}, "64,000,000"),
        ({"ImageWidth": 8000, "ImageLength": 8000}, "1,073,741,824"),
        ({"TileWidth": 1 << 15, "TileLength": 1 << 15}, "1,073,741,824"),
    ],
)
def test_a_huge_tiff_is_refused_from_its_header(four, tags, limit):
    stream = io.BytesIO(tiff(np.float64(four), tile=(16, 16), planarconfig="contig", **GREY))
    with tifffile.TiffFile(stream) as parsed:
        for name, value in tags.items():
            parsed.pages.first.tags[name].overwrite(value)
    with pytest.raises(ta.DataError, match=f"limit is {limit}"):
        images.decode_header(stream.getvalue(), "x")


def test_pages_of_different_depths_are_refused(folder):
    describe(folder, RGBN, image=tiff(folder.rgb, wide(folder.nir)))
    assert "different bit depths" in folder.error(lambda ds: ds[0].image())


@pytest.mark.parametrize("dtype", ["u1", "u2", "i4", "u4", "i8", "f4"])
def test_label_tiffs_give_ids(folder, dtype):
    content = tiff(folder.ids.astype(dtype), (folder.nir[::2, ::2], {"subfiletype": 1}))
    values, palette, transparent = images.decode_tiff_label(content, "x")
    assert values.dtype in (np.uint8, np.uint16)
    assert np.array_equal(values, folder.ids)
    assert palette is transparent is None


def test_label_tiffs_with_a_palette_alpha_or_one_bit(folder):
    image, mask = Image.fromarray(folder.ids), folder.ids == 2
    image.putpalette(colors := [0, 0, 0, 128, 0, 0, 1, 2, 255])
    values, palette, _ = images.decode_tiff_label(saved(image, "TIFF"), "x")
    assert np.array_equal(values, folder.ids)
    assert palette[:3].ravel().tolist() == colors
    content = tiff(np.dstack([folder.rgb, np.uint8(255) * ~mask]))
    values, _, transparent = images.decode_tiff_label(content, "x")
    assert np.array_equal(values, folder.rgb)
    assert np.array_equal(transparent, mask)
    for content in tiff(mask), saved(mask, "TIFF"), saved(mask, "TIFF", compression="group4"):
        values = images.decode_tiff_label(content, "x")[0]
        assert values.dtype == bool
        assert np.array_equal(values, mask)


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda ids: tiff(np.int32(ids) - 1), "outside 0 to 65535"),
        (lambda ids: tiff(np.float32(ids) / 2), "fractions"),
        (lambda ids: tiff(ids, compression="jpeg"), "JPEG"),
        (lambda ids: tiff(ids, ids, ids), "3 bands"),
    ],
)
def test_label_tiffs_that_cannot_be_right(folder, save, cause):
    with pytest.raises(ta.DataError, match=cause):
        images.decode_tiff_label(save(folder.ids), "x")


def with_sbit(pixels, bits):
    content = saved(pixels)
    return content[:33] + chunk(b"sBIT", bytes([bits])) + content[33:]


@pytest.mark.parametrize(
    ("settings", "save"),
    [
        ("", lambda nir: np.dstack([nir] * 3)),
        ("", wide),
        ("nir_bits = 12", lambda nir: wide(nir, 4095)),
        ('nir_channel = "blue"', lambda nir: np.dstack([~nir, ~nir, nir])),
        ("", lambda nir: tiff(wide(nir, 4095), extratags=[(281, "H", 1, 4095)])),
        ("", lambda nir: tiff(wide(nir), extratags=[(281, "H", 1, 4095)])),
        ("", lambda nir: with_sbit(wide(nir), 12)),
        ("", lambda nir: tiff(nir / 255)),
        ("nir_bits = 8", lambda nir: tiff(np.int32(nir))),
        ("nir_white = 10000", lambda nir: wide(nir, 10_000)),
        ("nir_white = 100", lambda nir: tiff(np.float32(nir / 2.55))),
    ],
)
def test_every_form_of_nir_gives_the_same_ndvi(folder, settings, save):
    describe(folder, settings, image=folder.rgb, nir=save(folder.nir))
    nir, red = folder.nir.astype(float), folder.rgb[..., 0]
    assert np.allclose(folder.open()[0].ndvi(), (nir - red) / (nir + red), atol=5e-3)


@pytest.mark.parametrize("settings", ["", "nir_bits = 12"])
def test_twelve_bits_a_sample_need_no_statement(folder, settings):
    bits = np.unpackbits(wide(folder.nir, 4095).astype(">u2").view("u1")).reshape(-1, 16)
    packed = np.packbits(bits[:, 4:]).reshape(24, 48)
    with tifffile.TiffFile(stream := io.BytesIO(tiff(packed, metadata=None))) as parsed:
        parsed.pages.first.tags["BitsPerSample"].overwrite(12)
        parsed.pages.first.tags["ImageWidth"].overwrite(32)
    describe(folder, settings, image=folder.rgb, nir=stream.getvalue())
    assert_same(folder.open()[0].nir(), folder.nir, atol=0.04)


@pytest.mark.parametrize(
    ("save", "line", "white"),
    [
        (lambda nir: wide(nir, 255), "nir_bits = 8", 1),
        (lambda nir: wide(nir, 4095), "nir_bits = 12", 1),
        (lambda nir: wide(nir, 16_320), "nir_bits = 14", 16_320 / 16_383),
        (lambda nir: wide(nir, 9000), "nir_bits = 14", 9000 / 16_383),
        (lambda nir: with_sbit(wide(nir, 1000), 12), "nir_bits = 12", 1000 / 4095),
        (lambda nir: tiff(np.float32(nir)), "nir_white = 255", 1),
        (lambda nir: tiff(np.int16(wide(nir, 10_000))), "nir_white = 10000", 1),
        (lambda nir: tiff(nir / 255 / 512), "nir_white = 0.00195", 1),
    ],
)
def test_a_scale_that_the_files_leave_open_is_asked_for(folder, save, line, white):
    describe(folder, image=folder.rgb, nir=save(folder.nir))
    message = folder.error()
    assert line in message
    assert_same(folder.follow(message)[0].nir(), folder.nir * white, atol=0.04)


@pytest.mark.parametrize(("image", "nir"), [(65535, 16383), (4095, 65535), (4095, 16383)])
def test_bands_of_one_file_on_two_scales_are_asked_for(folder, image, nir):
    describe(folder, RGBN, image=tiff(wide(folder.rgb, image), wide(folder.nir, nir)))
    sample = folder.follow(folder.error())[0]
    assert_same(sample.image(), folder.rgb, atol=0.04)
    assert_same(sample.nir(), folder.nir, atol=0.04)


def test_a_nir_band_has_the_bits_of_its_file(folder, four):
    describe(folder, f"{RGBN}\nimage_bits = 12", image=tiff(wide(four, 4095), photometric="rgb"))
    assert_same(folder.open()[0].nir(), folder.nir, atol=0.04)


@pytest.mark.parametrize(("image", "nir"), [(9000, 40_000), (2000, 6000), (4095, 4095)])
def test_bands_on_one_scale_raise_no_alarm(folder, image, nir):
    describe(folder, RGBN, image=tiff(wide(folder.rgb, image), wide(folder.nir, nir)))
    assert np.array_equal(folder.open()[0].nir(), wide(folder.nir, nir))


def test_dark_16_bit_files_raise_no_alarm(folder):
    for nir in (
        wide(folder.nir, 17_000),
        wide(folder.nir // 8),
        with_sbit(wide(folder.nir, 9e3), 12),
    ):
        describe(folder, image=folder.rgb, nir=nir)
        assert len(folder.open()) == 1
    for frame in range(12):  # the first look misses the bright frame
        nir = wide(folder.nir, 60_000 if frame == 7 else 3000)
        describe(folder, frame=frame, image=folder.rgb, nir=nir)
    assert len(folder.open()) == 12


@pytest.mark.parametrize(
    ("settings", "save", "cause"),
    [
        ("nir_bits = 10", lambda nir: wide(nir, 4095), "more than the 10 bits"),
        ("nir_white = 255", lambda nir: tiff(nir * 39.0), "but white is 255"),
        ("", lambda nir: tiff(nir / 127.5 - 1), "holds no brightness"),
        ("", lambda nir: np.dstack([nir, ~nir, nir]), "nir_channel"),
        ("", lambda nir: np.dstack([nir, ~nir]), "has 2 bands, but NIR has one"),
        ("", lambda nir: nir[:12], "another shape"),
        ("", lambda nir: b"", "nir/1.tif: is empty"),
    ],
)
def test_nir_that_cannot_be_right_fails_its_frame(folder, settings, save, cause):
    describe(folder, settings, image=folder.rgb, nir=save(folder.nir))
    dataset = folder.open()
    assert_same(dataset[0].image(), folder.rgb)
    with pytest.raises(ta.DataError, match=cause):
        dataset[0].nir()


@pytest.mark.parametrize("mark", [np.nan, -10_000, 65535])
@pytest.mark.parametrize("more", ["", "[registration]\nhomography = [[1,0,0],[0,1,0],[0,0,1]]"])
def test_missing_floats_have_no_ndvi_and_highlights_are_clipped(folder, mark, more):
    nir = np.float32(folder.nir / 255)
    nir[:8], nir[12, 5:7] = mark, (1.4, -0.02)
    describe(folder, more, image=folder.rgb, nir=tiff(nir, extratags=[(42113, "s", 0, "65535")]))
    sample = folder.open()[0]
    assert np.isnan(sample.ndvi()).all(axis=1).tolist() == [True] * 8 + [False] * 16
    assert sample.nir()[12, 5:7].tolist() == [65535, 0]


def test_smaller_nir_is_enlarged_about_pixel_centres(folder):
    describe(folder, image=folder.rgb, nir=np.tile(np.arange(16, dtype=np.uint8) * 8, (12, 1)))
    assert np.array_equal(folder.open()[0].nir()[5, 1:-1], np.arange(1, 31) * 4 - 2)


def test_nir_of_another_shape_is_stretched_if_asked(folder):
    describe(folder, "nir_stretch = true", image=folder.rgb, nir=folder.nir[:12])
    assert folder.open()[0].nir().shape == (24, 32)


def upright(pixels, orientation):
    """What Pillow shows for this tag."""
    image = Image.open(io.BytesIO(saved(pixels, orientation=orientation)))
    return np.array(ImageOps.exif_transpose(image))


def tagged(pixels, kind, orientation):
    """A file with this tag, and the pixels that it stores."""
    if kind == "TIFF":
        return tiff(pixels, extratags=[(274, "H", 1, orientation)]), pixels
    content = saved(pixels, kind, orientation)
    return content, np.array(Image.open(io.BytesIO(content)))


@pytest.fixture
def ids(folder):
    """A label that each turn and each mirroring changes."""
    return folder.nir % 3


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("drawn_on", ["upright", "stored"])
def test_an_image_is_never_turned_against_its_mask(folder, ids, orientation, kind, drawn_on):
    content, stored = tagged(folder.rgb, kind, orientation)
    tag = orientation if drawn_on == "upright" else 1
    image, nir, label = (upright(pixels, tag) for pixels in (stored, folder.nir, ids))
    describe(folder, NAMES, image=content, nir=nir, label=label)
    if orientation in (2, 3, 4):
        assert f"EXIF orientation {orientation}" in folder.error()
        describe(
            folder, f'{NAMES}\norientation = "{drawn_on}"', image=content, nir=nir, label=label
        )
    sample = folder.open()[0]
    assert sample.size == label.shape[::-1]
    assert_same(sample.image(), image)
    assert_same(sample.nir(), nir)
    assert_same(sample.label(), label)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("tag", [1, 6])
def test_packs_and_exports_of_tagged_images(folder, ids, kind, tag, tmp_path):
    image, nir = (tagged(pixels, kind, 6)[0] for pixels in (folder.rgb, folder.nir))
    describe(folder, NAMES, image=image, nir=nir, label=upright(ids, tag))
    assert_outputs_agree(folder.open(), tmp_path)


@pytest.mark.parametrize("orientation", [3, 8])
def test_files_with_one_tag_are_upright(folder, ids, orientation):
    arrays = {"image": folder.rgb, "nir": folder.nir, "label": ids}
    describe(folder, NAMES, **{r: saved(v, orientation=orientation) for r, v in arrays.items()})
    for role, pixels in arrays.items():
        assert_same(getattr(folder.open()[0], role)(), upright(pixels, orientation))


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_lone_image_is_upright_unless_stated(folder, orientation):
    """A fax goes through libtiff, which applies a part of the tag on its own."""
    content = saved(folder.nir > 127, "TIFF", orientation, compression="group4")
    stored = np.uint8(255) * (folder.nir > 127)
    describe(folder, image=content)
    assert_same(folder.open()[0].image()[..., 0], upright(stored, orientation))
    describe(folder, 'orientation = "stored"', image=content)
    assert_same(folder.open()[0].image()[..., 0], stored)


def test_untagged_nir_turns_with_an_image_whose_mask_is_upright(folder, ids):
    image = saved(folder.rgb, orientation=6)
    describe(folder, NAMES, image=image, nir=folder.nir, label=upright(ids, 6))
    assert_same(folder.open()[0].nir(), upright(folder.nir, 6))


@pytest.mark.parametrize("role", ["nir", "label"])
def test_a_tag_on_the_partner_alone_counts(folder, ids, role):
    describe(folder, NAMES, image=folder.rgb, **{role: saved(ids, orientation=3)})
    message = folder.error()
    assert f"{role}/1.png has the EXIF orientation 3" in message
    assert_same(getattr(folder.follow(message)[0], role)(), ids[::-1, ::-1])


def test_a_square_or_a_registration_leaves_a_quarter_turn_open(folder, ids):
    describe(folder, NAMES, image=saved(folder.rgb[:, :24], orientation=6), label=ids[:, :24])
    assert "EXIF orientation 6" in folder.error()
    shift = "[registration]\nhomography = [[1, 0, 4], [0, 1, 0], [0, 0, 1]]"
    files = {"image": saved(folder.rgb, orientation=6), "nir": saved(folder.nir, orientation=6)}
    describe(folder, shift, **files)
    message = folder.error()
    assert "[registration] was made" in message
    sample = folder.follow(message)[0]
    assert_same(sample.nir()[:, 4:], upright(folder.nir, 6)[:, :-4])
    assert sample.nir_mask().all(axis=0).tolist() == [False] * 4 + [True] * 20


def test_a_tag_that_opening_misses_fails_its_frame(folder, ids):
    for frame in range(12):
        image = saved(folder.rgb, orientation=3 if frame == 7 else None)
        describe(folder, NAMES, frame, image=image, label=ids)
    dataset = folder.open()
    with pytest.raises(ta.DataError, match=r"7\.png: has the EXIF orientation 3") as caught:
        dataset[7].image()
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_exif_after_the_pixels_as_imagemagick_writes_it(folder):
    exif, content = Image.Exif(), saved(folder.rgb)
    exif.endian, exif[274] = "<", 6
    parts = chunk(b"bKGD", bytes(6)), content[33:-12], chunk(b"eXIf", exif.tobytes()[6:])
    describe(folder, image=content[:33] + b"".join(parts) + content[-12:])
    assert_same(folder.open()[0].image(), upright(folder.rgb, 6))


@pytest.mark.parametrize("exif", [b"II*\0\xff\xff\xff\xff", b"MM\0*\0\0\0\x08\0\x09\x01", b"junk"])
def test_damaged_exif_is_no_orientation(folder, exif):
    describe(folder, image=saved(folder.rgb, exif=exif))
    assert_same(folder.open()[0].image(), folder.rgb)


def test_the_image_files_in_a_released_pack_read_as_they_did(tmp_path):
    """Release 0.1 wrote the pack and the pixels. Neither must ever be written again."""
    expected, dataset = np.load(OLD_PACK / "expected.npz"), ta.open(OLD_PACK / "pack")
    ta.convert(dataset, tmp_path, to="hdf5", workers=1)
    assert len(dataset) == len(expected) == 6
    for sample in [*dataset, *ta.open(tmp_path)]:
        assert np.array_equal(sample.image(), expected[sample.key.removeprefix("all/")])
        exported = np.frombuffer(image_file(sample)[1], np.uint8)
        assert np.array_equal(cv2.imdecode(exported, cv2.IMREAD_COLOR)[..., ::-1], sample.image())
