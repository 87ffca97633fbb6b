"""Writes classic.jsonl: tiny checkpoints as transformers saves them, with what each makes of some tokens.

    python tests/golden/classic.py

That is GPT-2's last logits, a classifier's score of a pair, or else an embedding: the mean of an encoder's
rows, or a decoder's last. Weights follow from their names, as in families.py.
"""

import json
import tempfile
from importlib import import_module
from pathlib import Path

from families import BASE, TOKENS, Config, weights

# The second text of a pair starts here.
SECOND = 6
ENCODER: Config = {"num_attention_heads": 2, "num_labels": 1, "initializer_range": 0.2}
MODELS: list[tuple[str, str, Config]] = [
    ("gpt2", "AutoModelForCausalLM", {"num_attention_heads": 2, "scale_attn_by_inverse_layer_idx": True}),
    ("bert", "AutoModel", ENCODER),
    ("bert", "AutoModelForSequenceClassification", ENCODER),
    ("xlm-roberta", "AutoModelForSequenceClassification", ENCODER | {"type_vocab_size": 1, "pad_token_id": 1}),
    ("qwen3", "AutoModel", {"head_dim": 32, "tie_word_embeddings": True}),
]


def record(family: str, auto_name: str, own: Config, folder: Path) -> Config:
    torch, transformers, files = map(import_module, ("torch", "transformers", "safetensors.numpy"))
    auto = getattr(transformers, auto_name)
    auto.from_config(transformers.AutoConfig.for_model(family, **BASE | own)).save_pretrained(folder)
    path = folder / "model.safetensors"
    shapes = {name: tensor.shape for name, tensor in sorted(files.load_file(path).items())}
    files.save_file({name: weights(name, shape) for name, shape in shapes.items()}, path, {"format": "pt"})
    inputs = {"input_ids": torch.tensor([TOKENS])}
    if family == "bert" and auto_name != "AutoModel":
        inputs["token_type_ids"] = (torch.arange(len(TOKENS)) >= SECOND).long()[None]
    output = auto.from_pretrained(folder, attn_implementation="eager")(**inputs)[0][0]
    if auto_name == "AutoModel":
        output = torch.nn.functional.normalize(output.mean(0) if family == "bert" else output[-1], dim=0)
    elif family == "gpt2":
        output = output[-1]
    config = json.loads((folder / "config.json").read_text())
    return {"logits": [round(it, 7) for it in output.tolist()], "config": config, "shapes": shapes}


def main() -> None:
    with Path(__file__).with_suffix(".jsonl").open("w") as out:
        for family, auto_name, own in MODELS:
            with tempfile.TemporaryDirectory() as folder:
                print(json.dumps(record(family, auto_name, own, Path(folder)), separators=(",", ":")), file=out)


if __name__ == "__main__":
    main()
