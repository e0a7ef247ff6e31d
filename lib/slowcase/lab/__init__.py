"""A notebook's side of slowcase: it measures or looks up, and shows.

lab.py is the `Lab`, whose `Origin` (origin.py) chooses between measuring and a `Replay` (replay.py).
history.py tells whether what has run by hand is the saved notebook. display.py shows claims, tables and
figures. abilities.py and doctor.py say what this machine can do. Under the command, protocol.py is the
channel to it, checkpoints.py saves each measurement as it ends, and used_files.py notes the code in use.
"""
