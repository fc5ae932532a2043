from tests.support.swatches import start_runtime

__all__ = ["start_runtime"]
