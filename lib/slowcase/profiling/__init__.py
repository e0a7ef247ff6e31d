"""Profile one program: a function, a script, a command or a file.

entry.py chooses among those, and result.py is the outcome. function.py watches a function in this process.
script.py runs a script in a process of its own, under script_host.py, where loops.py and steady_steps.py find
its steps. command.py traces any program from inside. looking_inside.py chooses the kernels to inspect.
figures.py draws a profile, comparing.py sets two side by side, and reproducing.py writes a notebook for one
operator.
"""
