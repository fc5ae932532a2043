"""Compare image encoders and score weights by leave-one-out accuracy on train files, with no model calls.

python benchmarks/encoders.py DATA --cache DIR

"""

import argparse
import json
import pickle
from collections import Counter
from pathlib import Path

import numpy as np

from treeshot.encoder import ImageTower, TextTower, compute_maxsim, get_embedding_text
from treeshot.images import normalise
from treeshot.settings.storage import EncoderSettings
from treeshot.types import Problem

ENCODERS = ["google/siglip-base-patch16-224", "facebook/dinov2-small", "google/siglip2-base-patch16-224"]
ROW_COUNTS = {"grocery": 500, "beans": 300, "scienceqa": 200}


def embed_cached(cache, name, tower, inputs):
    path = cache / (name.replace("/", "--") + ".pickle")
    if not path.exists():
        path.write_bytes(pickle.dumps(tower(inputs)))
    return pickle.loads(path.read_bytes())


def compute_pairwise_scores(vectors):
    pooled = np.stack([item.pooled for item in vectors])
    tokens = np.concatenate([item.tokens for item in vectors])
    counts = np.array([len(item.tokens) for item in vectors])
    return np.stack(
        [pooled @ pooled.T, np.stack([compute_maxsim(item.tokens, tokens, counts) for item in vectors])]
    )


def compute_vote_accuracy(rows, scores):
    """Return the percentage of rows whose 3 nearest neighbours vote for their answer (in ScienceQA, their lecture)."""
    np.fill_diagonal(scores, -np.inf)
    labels = [row.get("lecture", "") if "subject" in row else row["answer"] for row in rows]
    votes = [
        Counter(labels[index] for index in np.argsort(-row_scores)[:3]).most_common(1)[0][0]
        for row_scores in scores
    ]
    return 100 * np.mean([vote == label for vote, label in zip(votes, labels, strict=True)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path, required=True)
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    print("| image encoder | image share | token weight |", " | ".join(ROW_COUNTS), "| mean |")
    for encoder in ENCODERS:
        tower = ImageTower(encoder, None)
        datasets = []
        for name, count in ROW_COUNTS.items():
            lines = (args.data / name / "train.jsonl").read_text().splitlines()[:count]
            rows = [json.loads(line) for line in lines]
            images = [normalise((args.data / name / row["image"]).read_bytes()) for row in rows]
            texts = [
                get_embedding_text(Problem(row["question"], (), tuple(row["choices"]), row.get("hint", "")))
                for row in rows
            ]
            image = compute_pairwise_scores(embed_cached(args.cache, f"{name}-{encoder}", tower, images))
            text = compute_pairwise_scores(
                embed_cached(args.cache, f"{name}-text", TextTower(EncoderSettings().text, None), texts)
            )
            datasets.append((rows, image, text))
        for image_share in (0.3, 0.5, 0.7, 1):
            for token_weight in (0, 0.05, 0.1, 0.25, 0.5, 1):
                weights = [1 - token_weight, token_weight]
                accuracies = [
                    compute_vote_accuracy(
                        rows, np.tensordot(weights, image_share * image + (1 - image_share) * text, 1)
                    )
                    for rows, image, text in datasets
                ]
                cells = " | ".join(f"{value:.1f}" for value in [*accuracies, np.mean(accuracies)])
                print(f"| {encoder} | {image_share} | {token_weight} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
