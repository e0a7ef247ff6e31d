"""`slowcase verify` and `slowcase speedup`: race and check whole scripts, each in a process of its own.

Outside, plan.py says which steps are checked and which are timed. arena.py starts the processes and freezes
those whose turn it is not, heat.py has them take turns, and judging.py compares what they recorded.
verifying.py does that for two scripts, and search.py for each set of edits that it tries.

Inside each process, side_host.py and side.py stop the script between steps. They use seeds.py, stopwatch.py
and moments.py, which finds a loop's results through variables.py. messages.py has what passes between the
two.
"""
