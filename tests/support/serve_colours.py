"""Run `treeshot` with the fake encoder. Worker processes import this file, so they use it too."""

import treeshot.runtime
from tests.support.fakes import ColourEncoder
from treeshot.cli import main

treeshot.runtime.TransformerEncoder = lambda *_: ColourEncoder()

if __name__ == "__main__":
    main()
