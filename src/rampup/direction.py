"""Whether higher or lower is better, as far as a metric's name says."""

import re

_LOWER = re.compile(
    r"loss|logloss|err|errors?|mae|mse|rmse|nrmse|msle|rmsle|mape|smape|wape|mase|crps|nll|ppl|perplexity|wer|cer|eer|"
    r"bpc|bpb|bpd|ce|bce|xent|crossentropy|kl|kld|divergence|deviance|distance|dist|fid|lpips|brier|ece|l1|l2|huber|"
    r"hinge|cost|regret|misclassification|misclassified"
)
_HIGHER = re.compile(
    r"acc|accuracy|correct|right|match|auc|auroc|auprc|ap|map|f1|fbeta|precision|recall|sensitivity|specificity|hr|"
    r"hits?|ndcg|mrr|top\d*|bleu|rouge\w?|chrf|dice|m?iou|jaccard|r2|psnr|ssim|mcc|kappa|pearson|spearman|reward|elbo"
)
_NEVER_AN_ERROR = {"acc", "accuracy", "auc", "auroc", "f1", "precision", "recall"}


def direction_by_name(metric: str) -> int | None:
    """+1 for a name like `val_acc`, -1 for one like `valMAE` or `dice_loss`, and None if it does not say."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", metric).lower()
    text = re.sub(r"cross.entropy|false.(negative|positive)s?", "error", f"{metric.lower()} {spaced}")
    words = re.findall(r"[a-z0-9]+", text)
    is_lower, is_higher = (any(map(pattern.fullmatch, words)) for pattern in (_LOWER, _HIGHER))
    if {"neg", "negative", "minus"} & set(words):
        if {"likelihood", "elbo"} & set(words):
            return -1
        return 1 if is_lower else None  # scikit-learn negates its errors so that higher is better.
    if is_lower and not _NEVER_AN_ERROR.isdisjoint(words) and not _LOWER.fullmatch(words[-1]):
        return None  # as in `error_detection_f1`
    return -1 if is_lower else 1 if is_higher else None
