#!/usr/bin/env python3
"""Check that lm-evaluation-harness scores a multiple-choice task through `kgen serve` as through transformers.

    pip install 'lm-eval[api,hf]'
    kgen serve FOLDER --device cpu --activations f32 &
    harness.py http://127.0.0.1:8080 FOLDER
"""

# The harness is not among the linters' packages.
# mypy: disable-error-code="import-not-found"

import random
import sys
from typing import Any

import datasets
import lm_eval

# In nats, for a whole answer. Both sides compute in f32, but kgen keeps keys and values in f16.
TOLERANCE = 0.02
CAPITALS = {
    "France": "Paris",
    "Peru": "Lima",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Iceland": "Reykjavík",
    "Canada": "Ottawa",
    "Mongolia": "Ulaanbaatar",
    "Australia": "Canberra",
    "Burkina Faso": "Ouagadougou",
    "Brazil": "Brasília",
    "Switzerland": "Bern",
    "Malaysia": "Kuala Lumpur",
}


def questions(**_: object) -> Any:
    rng, rows = random.Random(0), []
    for country, capital in CAPITALS.items():
        choices = rng.sample([city for city in CAPITALS.values() if city != capital], 3)
        answer = rng.randrange(4)
        choices.insert(answer, capital)
        rows.append({"country": country, "choices": choices, "answer": answer})
    return datasets.DatasetDict(test=datasets.Dataset.from_list(rows))


def score(model: str, arguments: dict[str, object]) -> tuple[float, list[tuple[float, bool]]]:
    """The accuracy, and for each choice its log-likelihood and whether it is the greedy one."""
    task = {
        "task": "capitals",
        "custom_dataset": questions,
        "test_split": "test",
        "fewshot_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: What is the capital of {{country}}?\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    run = lm_eval.simple_evaluate(model, arguments, tasks=[task], num_fewshot=4, batch_size=4, device="cpu")
    choices = [choice for sample in run["samples"]["capitals"] for choice in sample["filtered_resps"]]
    return run["results"]["capitals"]["acc,none"], choices


def main() -> None:
    url, folder = sys.argv[1:]
    served, ours = score("local-completions", {"model": folder, "base_url": f"{url}/v1/completions"})
    direct, theirs = score("hf", {"pretrained": folder, "dtype": "float32"})
    pairs = list(zip(ours, theirs, strict=True))
    gap = max(abs(own[0] - other[0]) for own, other in pairs)
    print(f"accuracy {served:.3f} against {direct:.3f}; {len(pairs)} log-likelihoods differ by at most {gap:.4f}")
    sys.exit(served != direct or gap > TOLERANCE or any(own[1] != other[1] for own, other in pairs))


if __name__ == "__main__":
    main()
