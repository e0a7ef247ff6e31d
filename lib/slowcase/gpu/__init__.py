"""Asking the GPU about itself, and tracing it.

`cards` lists the GPUs that a command may use, `devices` says which of them this process works on, and
`machine` reads facts from the driver. `device` is the GPU as the stopwatch sees it. `ceilings` measures how
fast it can move memory and multiply, and `contention` notices when a busy CPU spoils a measurement.

`tracer` traces a call through torch's profiler, and `injection` traces a whole process with the CUPTI library
in native/. `pointers` notices tensors whose memory is not the GPU's own. `flags` saves and restores torch's
global settings, and `torch_internals` is the one place that uses torch's private names.
"""
