"""Running a user's program without doing harm.

`runner.run` is the one way in which scripts, commands and ncu are started. It starts a warden, a small
process that is the program's parent. The warden times the program, passes signals on, and ends whatever the
program leaves running, even if slowcase itself is killed.

A program that may be cut short or repeated runs *protected*. The kernel stops it at each system call that
names a file (`ptrace`), and the warden points that call (`redirecting`) at a private copy (`scratch`).
This covers every writer, needs no root, and works in a container that forbids mounts and user namespaces,
which overlayfs, bubblewrap and FUSE do not. A preloaded library would miss static programs, and Rust
libraries that make their own system calls.
"""
