"""Writes tiny_models.jsonl: whole rows of logits for the models of tests/support/golden.rs.

    python tests/golden/tiny_models.py

It needs cargo, torch, transformers and gguf. A folder gives transformers' logits after the last token.
transformers runs no MTP blocks, so a GGUF gives those of three draft steps by mtp.py.
"""

import json
import subprocess
import tempfile
from importlib import import_module
from pathlib import Path

from families import TOKENS
from mtp import Model

# As `TEXT` and `HELD` in tests/internal/drafts.rs.
TEXT = [74, 157, 69, 160, 5, 110, 87, 106, 240, 179, 37, 61, 18, 64]
HELD = 11
STEP_OUTER = {
    "tie_word_embeddings": False,
    "vision_config": {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2},
}
IMAGE_PARTS = ("model.vision_model.", "model.multi_modal_projector.")


def last_logits(folder: Path) -> list[float]:
    torch, transformers = map(import_module, ("torch", "transformers"))
    settings = json.loads((folder / "config.json").read_text())
    auto, config = transformers.AutoModelForCausalLM, transformers.AutoConfig.from_pretrained(folder)
    if settings["model_type"] == "step3p5":
        # transformers has this family only with an image encoder, which no token passes through.
        auto = transformers.AutoModelForImageTextToText
        config = transformers.AutoConfig.for_model("step3p7", text_config=settings, **STEP_OUTER)
    model, loading = auto.from_pretrained(
        folder, config=config, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32,
        output_loading_info=True,
    )  # fmt: skip
    missing = [it for it in loading["missing_keys"] if not it.startswith(IMAGE_PARTS)]
    if missing or loading["unexpected_keys"]:
        raise SystemExit(f"transformers does not take {folder.name} as it is: {loading}")
    return list(model(input_ids=torch.tensor([TOKENS]), use_cache=False).logits[0, -1].tolist())


def draft_logits(gguf: Path) -> list[float]:
    return list(Model(str(gguf)).draft_logits(TEXT[:HELD], TEXT[HELD:]).ravel().tolist())


def record(models: Path) -> None:
    lines = []
    for path in sorted(models.iterdir()):
        logits = last_logits(path) if path.is_dir() else draft_logits(path)
        lines.append(json.dumps([path.stem, [round(it, 5) for it in logits]], separators=(",", ":")) + "\n")
    Path(__file__).with_suffix(".jsonl").write_text("".join(lines))


def main() -> None:
    with tempfile.TemporaryDirectory() as models:
        subprocess.run(["cargo", "run", "--example", "tiny_models", models], cwd=Path(__file__).parent, check=True)
        record(Path(models))


if __name__ == "__main__":
    main()
