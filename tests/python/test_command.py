"""The `kgen` command inside Python, where the process's executable and arguments are not its own."""

import json
import os
import re
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import gguf
import kgen
import numpy as np
from transformers.convert_slow_tokenizer import bytes_to_unicode

KGEN = [sys.executable, "-m", "kgen"]


def write_model(path: Path) -> None:
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    sizes = {"block_count": 1, "context_length": 64, "embedding_length": 32, "feed_forward_length": 32}
    for key, value in (sizes | {"attention.head_count": 1}).items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*bytes_to_unicode().values(), "zz"])
    writer.add_token_merges(["z z"])
    writer.add_chat_template("[[{{ messages[0].content }}]]")
    writer.add_tensor("token_embd.weight", random.standard_normal((257, 32), np.float32))
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(32, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", random.standard_normal((32, 32), np.float32) / 8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_output_and_status_are_the_commands() -> None:
    version = subprocess.run([*KGEN, "--version"], capture_output=True, text=True, check=True)
    assert version.stdout == f"kgen {kgen.__version__}\n"
    for arguments, status, cause in [(["run"], 2, "Usage: kgen run"), (["inspect", "./absent.gguf"], 1, "absent")]:
        outcome = subprocess.run([*KGEN, *arguments, "--offline"], capture_output=True, text=True, check=False)
        assert (outcome.returncode, outcome.stdout) == (status, "")
        assert cause in outcome.stderr


def test_ctrl_c_ends_a_command_that_waits(tmp_path: Path) -> None:
    os.mkfifo(tmp_path / "template")
    write_model(tmp_path / "tiny.gguf")
    arguments = ["serve", "tiny.gguf", "--device", "cpu", "--port", "0", "--chat-template", "template"]
    # A shell starts its background jobs with Ctrl-C ignored, which a handler here keeps from the child.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    child = subprocess.Popen([*KGEN, *arguments], cwd=tmp_path, stderr=subprocess.DEVNULL)
    signal.signal(signal.SIGINT, before)
    try:
        # This returns once the command has opened the other end.
        with (tmp_path / "template").open("w"):
            child.send_signal(signal.SIGINT)
            assert child.wait(20) == -signal.SIGINT
    finally:
        child.kill()


def test_a_server_starts_its_own_command_to_render_a_chat(tmp_path: Path) -> None:
    write_model(tmp_path / "tiny.gguf")
    arguments = ["serve", "tiny.gguf", "--device", "cpu", "--port", "0"]
    with subprocess.Popen([*KGEN, *arguments], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            address = next(it[0] for line in server.stderr if (it := re.search(r"http://127[\d.]+:\d+", line)))
            body = json.dumps({"messages": [{"role": "user", "content": "abc"}], "max_tokens": 2}).encode()
            request = urllib.request.Request(f"{address}/v1/chat/completions", body, {"content-type": "application/json"})
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as answer:
                assert json.load(answer)["usage"]["prompt_tokens"] == len("[[abc]]")
        finally:
            server.kill()


def test_nvrtc_comes_from_its_wheel_in_the_environment(tmp_path: Path) -> None:
    folder = tmp_path / "nvidia/cu13/lib"
    folder.mkdir(parents=True)
    source = Path(__file__).parents[1] / "drivers/nvrtc.cpp"
    flags = ["-std=c++17", "-shared", "-fPIC", "-DMAJOR=13", "-DMINOR=77", "-DCAPABILITIES=90"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", folder / "libnvrtc.so.13"], check=True)
    (folder / "libnvrtc-builtins.so.13.77").symlink_to("libnvrtc.so.13")
    settings = {name: value for name, value in os.environ.items() if name not in ("CUDA_HOME", "CUDA_PATH")}
    settings["PYTHONPATH"] = os.pathsep.join([str(tmp_path), *sys.path])
    settings["KGEN_CACHE"] = str(tmp_path / "cache")
    arguments = ["gen", "--emit", "ptx", "--format", "Q8_0", "--arch", "sm_90a", "--offline"]
    outcome = subprocess.run([*KGEN, *arguments], env=settings, capture_output=True, text=True, check=False)
    assert "compiled by 13.77" in outcome.stdout, outcome.stderr
