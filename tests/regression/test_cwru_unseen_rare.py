"""The README's headline scenario, on the CWRU recordings."""


def test_relation_kd_meets_accuracy_and_size_on_cwru(run, shared_data):
    result = run(
        scenario="cwru-unseen-rare", data_dir=str(shared_data / "cwru"), window=2048, split="development"
    )
    assert result["accuracy"] >= 0.99 and result["rare_recall"] >= 0.95
    assert result["parameters"] <= 5000 and result["largest_upload_bytes"] <= 32_000
