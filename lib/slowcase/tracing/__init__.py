"""From a trace to a Step: who launched what, from where, how much work it was, and why the GPU idled."""
