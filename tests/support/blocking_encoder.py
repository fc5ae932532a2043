import threading

from tests.support.fakes import ColourEncoder


class BlockingEncoder(ColourEncoder):
    """Blocks its thread in `encode`, like a real encoder, until `released` is set."""

    def __init__(self):
        super().__init__()
        self.released = threading.Event()

    def encode(self, problems):
        self.released.wait(120)
        return super().encode(problems)
