"""`kgen.quantize` and `kgen.dequantize`, against the `gguf` package."""

import multiprocessing
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import kgen
import numpy as np
import pytest
from numpy.typing import NDArray

ROOT = Path(__file__).parents[2]

# Those that the package decodes, and of them those that it also encodes.
ENCODED = ["BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "TQ1_0", "TQ2_0", "MXFP4"]
DECODED = [*ENCODED, "F32", "F16", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "NVFP4"]
DECODED += ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]


def weights(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def error(decoded: NDArray[Any], values: NDArray[Any]) -> float:
    return float(np.linalg.norm(decoded - values) / np.linalg.norm(values))


@pytest.mark.parametrize("format", DECODED)
def test_gguf_reads_the_blocks_as_kgen_does(format: str) -> None:
    kind, values = gguf.GGMLQuantizationType[format], weights(2, 3, 512)
    blocks = kgen.quantize(values, format)
    assert blocks.dtype == np.uint8 and blocks.shape == gguf.quant_shape_to_byte_shape(values.shape, kind)
    decoded = kgen.dequantize(blocks, format)
    np.testing.assert_array_equal(decoded, gguf.dequantize(blocks, kind), strict=True)
    # No code of so many bits does better than 2^-bits on normal weights.
    assert error(decoded, values) < 2.5 * 2 ** -min(8 * blocks.size / values.size, 8)


@pytest.mark.parametrize("format", ENCODED)
def test_kgen_reads_the_blocks_of_gguf_and_makes_none_worse(format: str) -> None:
    kind, values = gguf.GGMLQuantizationType[format], weights(8, 512)
    theirs = gguf.quantize(values, kind)
    decoded = kgen.dequantize(theirs, format)
    np.testing.assert_array_equal(decoded, gguf.dequantize(theirs, kind), strict=True)
    assert error(kgen.dequantize(kgen.quantize(values, format), format), values) <= error(decoded, values)


def test_any_layout_and_float_type_gives_the_same_blocks() -> None:
    values = weights(6, 64).astype(np.float16)
    blocks = kgen.quantize(values.astype(np.float32), "Q8_0")
    for same in (values, values.astype(">f8"), np.asfortranarray(values), values.tolist()):
        np.testing.assert_array_equal(kgen.quantize(same, "q8_0"), blocks)
    np.testing.assert_array_equal(kgen.quantize(values[2], "Q8_0"), blocks[2])
    np.testing.assert_array_equal(kgen.dequantize(blocks[::2], "Q8_0"), kgen.dequantize(blocks, "Q8_0")[::2])
    assert kgen.dequantize(kgen.quantize(values[:0], "Q8_0"), "Q8_0").shape == (0, 64)


def test_rows_share_a_scale_only_within_their_matrix() -> None:
    values = weights(2, 3, 128)
    values[1] *= 1000
    apart = [kgen.quantize(it, "FP8_B128") for it in values]
    np.testing.assert_array_equal(kgen.quantize(values, "FP8_B128"), apart)


def test_a_folder_adds_formats_and_an_edit_counts_at_once(tmp_path: Path) -> None:
    spec = (ROOT / "docs/tutorial.md").read_text().split("```toml\n")[1].split("```")[0].split("[[vector]]")[0]
    file = tmp_path / "formats/nf3.toml"
    file.parent.mkdir()
    file.write_text(spec)
    values = weights(4, 64)
    blocks = kgen.quantize(values, "NF3", specs=tmp_path)
    assert blocks.shape == (4, 28)
    decoded = kgen.dequantize(blocks, "NF3", specs=str(tmp_path))
    assert error(decoded, values) < 0.2
    file.write_text(spec.replace('scale = "d"', 'scale = "2 * d"'))
    np.testing.assert_array_equal(kgen.dequantize(blocks, "NF3", specs=tmp_path), 2 * decoded)
    file.write_text(spec.replace('"u3"', '"u33"'))
    with pytest.raises(ValueError, match=r"nf3\.toml:\d+"):
        kgen.quantize(values, "NF3", specs=tmp_path)
    with pytest.raises(ValueError, match="unknown format"):
        kgen.quantize(values, "NF3")


def test_wrong_arguments_are_named(tmp_path: Path) -> None:
    damaged = weights(3, 32).astype(np.float64)
    damaged[2, 5] = 1e300
    cases: list[tuple[Callable[[Any, str], object], Any, str, type[Exception], str]] = [
        (kgen.quantize, weights(2, 32), "Q4K", ValueError, "Q4_K"),
        (kgen.quantize, weights(2, 32), "Q4_K", ValueError, "blocks of 256 values"),
        (kgen.quantize, damaged, "Q8_0", ValueError, "row 2 has inf in column 5"),
        (kgen.quantize, np.zeros((2, 32), np.uint8), "Q8_0", TypeError, "floats, not uint8"),
        (kgen.quantize, np.float32(1), "F16", ValueError, "single number"),
        (kgen.dequantize, weights(2, 34), "Q8_0", TypeError, "uint8, not float32"),
        (kgen.dequantize, np.zeros((2, 35), np.uint8), "Q8_0", ValueError, "blocks of 34 bytes"),
    ]
    for function, array, format, kind, cause in cases:
        with pytest.raises(kind, match=cause):
            function(array, format)
    with pytest.raises(OSError, match="absent"):
        kgen.quantize(weights(2, 32), "Q8_0", specs=tmp_path / "absent")


def test_other_threads_run_during_long_work() -> None:
    values, ticks = weights(256, 2048), [time.perf_counter()]
    worker = threading.Thread(target=kgen.quantize, args=(values, "Q4_K"))
    worker.start()
    while worker.is_alive():
        time.sleep(0.001)
        ticks.append(time.perf_counter())
    ticks.append(time.perf_counter())
    assert np.diff(ticks).max() < (ticks[-1] - ticks[0]) / 2


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_large_matrix_gets_the_blocks_of_its_bands() -> None:
    values = weights(3, 128, 640)
    bands = kgen.quantize(values, "FP8_B128").reshape(3 * 128, -1)
    np.testing.assert_array_equal(kgen.quantize(values.reshape(-1, 640), "FP8_B128"), bands)


def test_a_forked_process_quantizes_too() -> None:
    values = weights(64, 256)
    blocks = kgen.quantize(values, "Q4_K")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply_async(kgen.quantize, (values, "Q4_K")).get(60), blocks)
