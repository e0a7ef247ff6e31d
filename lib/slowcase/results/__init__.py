"""Judge what was measured, and show it. Nothing here imports torch.

result.py is a finished race, with its speed-ups from ratios.py and its `explain` from explanation.py.
comparing.py sets two results side by side: changes.py says how much each time changed, hidden_changes.py what
the times do not show, and judging.py what that means. versus.py does so for two commands. Each of them
describes itself as a `Report` (report.py), which is the one renderer of text, HTML, Markdown and JSON.
"""
