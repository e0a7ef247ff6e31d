"""Judge what was measured, and show it. Nothing here imports torch.

result.py is a finished race, with its speed-ups from ratios.py and its `explain` from explanation.py.
comparing.py judges two results against each other, with hidden_changes.py for what their times do not show, and
versus.py does so for two commands. Each of them describes itself as a `Report` (report.py), which is the one
renderer of text, HTML, Markdown and JSON.
"""
