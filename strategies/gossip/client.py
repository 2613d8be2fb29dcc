"""Gossip at a site: a peer encrypts its weights to the round's centre, and the centre averages them."""

import numpy as np

from strategies.base_client import Action
from strategies.client import SiteClient
from strategies.gossip.encryption import decrypt_update, encrypt_update, load_or_create_key
from strategies.runtime.arrays import (
    WEIGHTS,
    Arrays,
    InvalidReplyError,
    Shapes,
    add_prefix,
    average_models,
    require_finite,
    require_shapes,
    select_prefix,
    shapes_of,
)
from strategies.runtime.payloads import Request, Upload
from strategies.runtime.storage import deserialise, serialise

ENVELOPE, KEY, SENSORS, REJECTED = "envelope", "public-key", "sensors", "refused"
SEND_KEY, RESEND, AGGREGATE = "query.key", "train.resend", "train.aggregate"


class GossipClient(SiteClient):
    """Acts as a peer in `on_train` and `resend_update`, and as the centre in `aggregate_updates`."""

    def actions(self) -> dict[str, Action]:
        handlers = {SEND_KEY: self.send_key, RESEND: self.resend_update, AGGREGATE: self.aggregate_updates}
        return {**super().actions(), **handlers}

    def send_key(self, request: Request) -> Upload:
        """Uploads the site's public key."""
        public_key = load_or_create_key(self.store).public_key()
        return Upload({KEY: np.frombuffer(public_key.public_bytes_raw(), np.uint8)})

    def on_train(self, request: Request) -> Upload:
        upload = super().on_train(request)
        self.store.save("update", request.round, upload.arrays, durable=False)  # in case the centre fails
        return Upload(self._encrypt(upload.arrays, request), upload.trained_windows, upload.confusion)

    def resend_update(self, request: Request) -> Upload:
        """Uploads this round's weights again, encrypted to another centre."""
        return Upload(self._encrypt(self.store.load("update", request.round, exactly=True), request))

    def aggregate_updates(self, request: Request) -> Upload:
        """Uploads the unweighted mean (Eq. 1) of the valid updates, and the reason for each rejection."""
        shapes = shapes_of(self.upload_initial_weights(request).arrays)
        updates, sensor_masks, rejections = [], [], {}
        for peer, envelope in select_prefix(ENVELOPE, request.arrays).items():
            try:
                updates.append(self._decrypt(envelope.tobytes(), peer, request.round, shapes))
                sensor_masks.append(request.arrays[f"{SENSORS}/{peer}"].tolist())
            except InvalidReplyError as error:
                rejections[f"{REJECTED}/{peer}"] = str(error)
        # The mean of a single update would show the server that site's weights.
        mean = average_models(updates, [1] * len(updates), sensor_masks) if len(updates) > 1 else {}
        return Upload(add_prefix(WEIGHTS, mean), metrics=rejections)

    def _encrypt(self, update: Arrays, request: Request) -> Arrays:
        envelope = encrypt_update(serialise(update), request.config[KEY], self.site.name, request.round)
        return {ENVELOPE: np.frombuffer(envelope, np.uint8)}

    def _decrypt(self, envelope: bytes, peer: str, server_round: int, shapes: Shapes) -> Arrays:
        """Also validates the update, because the server can't read it."""
        plaintext = decrypt_update(envelope, load_or_create_key(self.store), peer, server_round)
        try:
            update, _ = deserialise(plaintext)
        except ValueError:
            raise InvalidReplyError("sent weights that can't be read") from None
        require_shapes(update, shapes)
        require_finite(update)
        return select_prefix(WEIGHTS, update)
