"""Tell what a compiled kernel does from its machine code. Nothing here needs a GPU.

`view.disassemble`, which is `sc.disassemble`, takes a kernel, or a file through `from_files`. `nvidia` and
`amd` compile it and list its instructions, the latter with `hip.h` in place of ROCm's headers. `summary`
counts those instructions in terms that hold for both vendors, and `mix` finds the costly kinds in SASS.

To learn how often instructions run and which addresses they touch, a kernel gets a counting copy.
`binaries` finds its PTX and its source lines, `ptx` parses that, and `instrumenting` writes the copy, with
the functions in `counting.ptx`. `racing/inspection.py` has the copy run, and `patterns` reads its log.
"""
