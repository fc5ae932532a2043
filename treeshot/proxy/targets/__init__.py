"""The three kinds of target. Each implements `upstream.Target`."""
