"""What only the casebook uses of the torch.cat report.

`ladder.py` has torch.cat's history as rungs, `peers.py` what `cat` is raced against, and `shapes.py` the
inputs.
"""
