"""Racing functions, or whole programs, against each other.

`race` checks, times and checks again, case by case. Each function is a `contender`. `staging` makes the state
that it works on and puts that back between calls, and `checking` is the referee of its results. `sampling`
decides which calls are timed and when to stop, and `sustained` times calls back to back instead. `progress`
shows how far a race has got, and `settings` lists what else could have changed a time.

`evidence` gathers what explain() needs, and `insides` what a trace cannot show, with the help of
`kernel_finder`, `duplicates` and `inspection`. `ncu` reads hardware counters. `command_races` races two
unchanged programs, each run of which is made by `commands`.
"""
