"""Notebooks and their recordings, as files. Nothing here imports torch.

catalog.py finds them, notebooks.py reads a notebook, and parameters.py its parameters. recording.py has the
stored form with its one reader and writer, migrations.py the earlier formats, and lookup.py finds a
measurement. staleness.py says whether a recording still speaks for the code, by fingerprints.py and
protocols.py.
"""
