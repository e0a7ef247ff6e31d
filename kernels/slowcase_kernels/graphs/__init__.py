"""`graphed`, which replays a training or inference step as a CUDA graph. It is plain torch.

A graph repeats a call's GPU work, on the same memory, and none of its Python. function.py decides when that
gives what the call would. capture.py makes one graph and feeds it, host_state.py notices when something that
the Python read has changed, and optimizers.py lets an optimizer's step and its learning rate into a graph.
"""
