"""Write remedies into a user's source, and keep its formatting.

A remedy asks a `Draft` (draft.py) for changes, which rewriting.py makes with LibCST and diffs.py turns into a
diff. segments.py chooses the statements that go into a CUDA graph, by the data flow that liveness.py finds.
"""
