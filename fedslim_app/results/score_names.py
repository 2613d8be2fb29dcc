"""The scores that tables and figures show, by their keys in result.json."""

SCORES = {
    "accuracy": "Accuracy",
    "macro_precision": "Macro-precision",
    "macro_f1": "Macro-F1",
    "rare_recall": "Rare recall",
}
