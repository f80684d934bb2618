"""Encrypts and authenticates what two workers on different machines send each other."""

import itertools
import struct

import torch
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from torch import Tensor

from sparsp_core.transport.message import ProtocolError

_TAG_BYTES = 16
_NONCE = struct.Struct("<HHQ")


class Sealer:
    """Encrypts or decrypts one direction between two workers, with AES-GCM. The `key` must be new for each pool.

    A piece's nonce is its sender, reader and number, so one that is repeated, reordered or another's does not open.
    """

    def __init__(self, key: bytes, sender: int, reader: int) -> None:
        self._cipher = AESGCM(key)
        self._nonces = (_NONCE.pack(sender, reader, number) for number in itertools.count())

    @staticmethod
    def room_for(piece: Tensor) -> Tensor:
        return torch.empty(len(piece) + _TAG_BYTES, dtype=torch.uint8)

    def seal(self, piece: Tensor) -> Tensor:
        sealed = self.room_for(piece)
        self._cipher.encrypt_into(next(self._nonces), piece.numpy().data, None, sealed.numpy().data)
        return sealed

    def open(self, sealed: Tensor, into: Tensor) -> None:
        try:
            self._cipher.decrypt_into(next(self._nonces), sealed.numpy().data, None, into.numpy().data)
        except InvalidTag:
            raise ProtocolError("a message was changed, repeated or forged") from None
