"""DFed-LT: the draw, the centre's mean, encryption and failover."""

import csv
from collections import Counter

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from flwr.app import Error, Message
from helpers import are_arrays_equal, get_action, get_message_arrays, load_weights
from safetensors import SafetensorError
from safetensors.numpy import load
from scipy.stats import chisquare

from strategies.client import SiteClient
from strategies.gossip.encryption import decrypt_update, encrypt_update
from strategies.gossip.strategy import draw_participants
from strategies.runtime.arrays import InvalidReplyError, select_prefix

GOSSIP = {"strategy": "gossip", "model": "spectral", "clients": 5, "partition": "iid"}
SITES = [f"site-{number}" for number in range(1, 6)]


def read_history(result):
    return list(csv.DictReader((result["folder"] / "history.csv").open()))


def test_draw_participants_is_uniform_with_minimum_count():
    sites = list("abcdefghij")
    draws = [draw_participants(sites, 0.7, 0, number) for number in range(3000)]
    assert {len(set(draw)) for draw in draws} == {7}
    centres = Counter(draw[0] for draw in draws)
    assert len(centres) == 10 and chisquare(list(centres.values())).pvalue > 0.01
    assert [len(draw_participants(sites[:n], 0.1, 0, 1)) for n in (2, 3, 10)] == [2, 3, 3]


def test_centre_computes_unweighted_mean_of_participants(run, wire):
    participants = draw_participants(SITES, 0.7, 0, 1)
    run(**GOSSIP | {"strategy": "fedavg"}, rounds=1, batch_size=32, learning_rate=1e-2, augment=False)
    models = [
        select_prefix("weights", get_message_arrays(reply))
        for site, _, reply in wire.list_exchanges("train")
        if site in participants
    ]
    wire.log.clear()
    result = run(**GOSSIP, rounds=1)
    final = load_weights(result)
    for name, value in final.items():
        np.testing.assert_allclose(value, np.mean([model[name] for model in models], 0), atol=1e-6)
    [(centre, _, reply)] = wire.list_exchanges("aggregate")
    assert are_arrays_equal(final, select_prefix("weights", get_message_arrays(reply)))
    [row] = read_history(result)
    assert row["centre"] == centre == participants[0] and set(row["participants"].split()) == set(
        participants
    )
    assert (
        len(wire.list_exchanges("train", 1)) + len(wire.list_exchanges("evaluate", 1)) == 5
    )  # everyone has the model


def test_server_receives_only_ciphertext(run, wire):
    result = run(**GOSSIP)
    for _, _, reply in wire.list_exchanges("train"):
        envelope = get_message_arrays(reply)["envelope"]
        assert chisquare(np.bincount(envelope)).pvalue > 1e-6
        with pytest.raises(SafetensorError):
            load(envelope.tobytes())
    assert not (result["folder"] / "site-state").exists()


def test_decrypt_update_requires_matching_key_sender_and_round():
    key = X25519PrivateKey.generate()
    envelope = encrypt_update(b"weights", key.public_key().public_bytes_raw(), "a", 3)
    assert decrypt_update(envelope, key, "a", 3) == b"weights"
    for attempt in ((X25519PrivateKey.generate(), "a", 3), (key, "b", 3), (key, "a", 4)):
        with pytest.raises(InvalidReplyError):
            decrypt_update(envelope, *attempt)


def test_failed_centre_is_replaced_without_retraining(run, wire):
    reference = run(**GOSSIP, rounds=1)
    first, second, *_ = draw_participants(SITES, 0.7, 0, 1)

    def fail_first_centre(site, request, reply):
        return (
            site == first
            and get_action(request) == "aggregate"
            and Message(Error(2, "disconnected"), reply_to=request)
        )

    wire.tamper = fail_first_centre
    result = run(**GOSSIP, rounds=1)
    assert read_history(result)[0]["centre"] == second
    assert result["trained_windows"] == reference["trained_windows"]
    assert are_arrays_equal(load_weights(result), load_weights(reference))


def test_centre_rejects_and_reports_nan_update(run, monkeypatch):
    peer, train = draw_participants(SITES, 0.7, 0, 1)[1], SiteClient.on_train

    def upload_nan(self, request):
        upload = train(self, request)
        if self.site.name == peer:
            upload.arrays["weights/head.output.bias"][0] = np.nan
        return upload

    monkeypatch.setattr(SiteClient, "on_train", upload_nan)
    result = run(**GOSSIP, rounds=1)
    assert peer not in read_history(result)[0]["participants"].split()
    assert any(note.startswith(peer) and "head.output.bias" in note for note in result["notes"])
