"""Test scores of `sessions` on real click logs beside the baselines, and with `scale` its speed-up."""

import sys

from measuring import data, rampup

CLICKSTREAM = ("--data", data("clickstream"), "--set", "item_column=page 2 (clothing model)")
RUNS = {
    "clickstream": CLICKSTREAM,
    "clickstream, 2 ranks": (*CLICKSTREAM, "--devices", 2),
    "clickstream, fast": (*CLICKSTREAM, "--recipe", "fast"),
    "clickstream, fast, GRU": (*CLICKSTREAM, "--recipe", "fast", "--set", "model=gru"),
    "clickstream, fast, masked": (*CLICKSTREAM, "--recipe", "fast", "--set", "training=masked"),
    "yoochoose-sample": ("--data", data("yoochoose-sample"), "--set", "pool_splits=true"),
}


def quality():
    for name, words in RUNS.items():
        result = rampup("train", "sessions", *words)
        test = result["metrics"]["test"]
        scores = (
            f"{who or 'model_'}{test[f'{who}recall@20']:.3f} / {test[f'{who}ndcg@20']:.3f}".replace("_", " ")
            for who in ("", "markov_", "popularity_")
        )
        print(f"{name}, {result['seconds']:.0f} s. Recall@20 / NDCG@20: {', '.join(scores)}", flush=True)


def speedup(out):
    outcome = rampup("scale", "sessions", *CLICKSTREAM, out=out)
    print(outcome["verdict"], outcome["speedup"], outcome["summary"])


if __name__ == "__main__":
    speedup(sys.argv[2]) if sys.argv[1:2] == ["scale"] else quality()
