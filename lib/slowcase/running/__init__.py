"""Taking notebooks from a command line to finished pages, on this machine's GPUs or through Slurm.

`jobs` turns the command line into jobs, one for each page, and `sweeps` reads the file of a sweep. `batch`
starts the jobs, either here (`local`) or as a Slurm array (`slurm`), and reports each as it ends. Either way
`one_job` takes a job to its page: `resume` says what an earlier command has already finished, `execution`
runs the notebook in the kernel that `jupyter` starts and watches, and `recorder` keeps a live run as a
recording. `signals` turns Ctrl-C and its like into an orderly stop.
"""
