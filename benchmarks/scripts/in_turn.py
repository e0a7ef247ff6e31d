"""Run a script that waits after its first iteration for a line on standard input: `in_turn.py SCRIPT.py`.

So many scripts can start and compile at once, and each still has the machine to itself while its clock runs.
"""

import runpy
import sys

import clock

tick = clock.tick


def waiting_tick(*arguments, **options):
    clock.tick = tick
    torch = sys.modules["torch"]
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    print("\nREADY", file=sys.stderr, flush=True)
    sys.stdin.readline()
    tick(*arguments, **options)


clock.tick = waiting_tick
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
