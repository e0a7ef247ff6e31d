"""Read other tools' results, so that they get the table and plots of a race.

`formats.read`, which is `sc.read`, offers a file to each reader in turn. A reader returns None if the format
is not its own, and otherwise a quote for each result, which `quotes` groups into cases. `hints` and
`formulas` hold what the user adds, and `floors` points out times that are only a fixed cost.

These know a tool's format: `nvbench`, `google`, `babelstream`, `gemm_tools`, `ncu` with `ncu_advice`,
`launches` and `summaries` (both for nsys and rocprof), `torch_tables`, and `recorded` (slowcase's own).
Those that read text find their tables and numbers with `tables`, and their units with `units`.

Any other table goes to `general`: `pasted` finds it, `columns` says what each column looks like, and `roles`
decides which are axes and which are contenders.
"""
