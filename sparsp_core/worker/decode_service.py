"""The requests that load, validate, time and run a VAE's decoder on a worker."""

from torch import Tensor

from sparsp_core.pool.model_requests import Decode, Problem, TimeDecoder, ValidateDecoder
from sparsp_core.pool.requests import Reset, serves
from sparsp_core.weights.requests import LoadDecoder
from sparsp_core.worker.decoder import Decoder
from sparsp_core.worker.service import Service


class DecodeService(Service):
    _decoder: Decoder | None = None

    def reset(self, request: Reset) -> None:
        super().reset(request)
        if self._decoder:
            self._decoder.leave()

    @serves(LoadDecoder)
    def load_decoder(self, request: LoadDecoder) -> None:
        self._decoder = None
        self.release()
        if request.contents:
            self._decoder = Decoder(request.build_config, request.contents.open(), self.link, self.hardware)

    @serves(ValidateDecoder)
    def validate_decoder(self, request: ValidateDecoder) -> Problem | None:
        assert self._decoder
        return self._decoder.validate(request.split, request.shape)

    @serves(TimeDecoder)
    def time_decoder(self, request: TimeDecoder) -> float:
        assert self._decoder
        return self._decoder.seconds(request.split, request.shape)

    @serves(Decode)
    def decode(self, request: Decode) -> Tensor | None:
        assert self._decoder
        return self._decoder.decode(request)
