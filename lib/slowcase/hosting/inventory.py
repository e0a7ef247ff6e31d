"""What a script has made and what its step does, each at its place in the user's source."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

# What a variable held. "tensors" are on the step's device, alone or in lists and dicts.
Kind = Literal["tensors", "host tensors", "plain", "model", "other"]


class Site(NamedTuple):
    """Where a call ends in the source. No two calls end at one place."""

    path: str
    line: int
    column: int  # in bytes of UTF-8, as Python counts them


@dataclass(eq=False)
class Call:
    """A call from the user's code into a library."""

    site: Site
    function: str  # with its module, such as "torch.cuda.memory.empty_cache"; a decorator may hide it
    is_in_the_step: bool = False
    takes_a_model: bool = False  # as its first argument, or as the object whose method it is
    made: list[str] = field(
        default_factory=list
    )  # the classes of the object that it made, with their modules
    settings: dict[str, Any] = field(default_factory=dict)  # that object's plain attributes


@dataclass
class Model:
    """A module that the step calls, and that no other such module holds."""

    expression: str  # that names it in the source, at `line`
    path: str
    line: int
    is_assigned_there: bool  # so that it can be named after that statement, and otherwise before
    classes: list[str]
    has_convolutions: bool  # whose weights are not channels-last
    blocks: str = ""  # the attributes that lead to its list of repeated blocks, such as ".model.layers"


@dataclass(eq=False)
class Line:
    """What one of the user's lines did in a step, with all that it called."""

    path: str
    number: int
    caller: tuple[str, int] | None  # the user's line that called its function
    variables: dict[str, Kind]  # of its function, as it began
    runs: int = 0
    operators: int = 0
    calls_a_model: bool = False
    builds_gradients: bool = False  # that is, makes a tensor that requires one
    runs_backward: bool = False
    differentiates: bool = False  # with torch.autograd.grad
    steps: bool = False  # an optimizer
    reads_weights: bool = False
    has_distribution_checks: bool = False  # which wait for the GPU, unless they are turned off
    # By an obstacle that is an upload, the variable here that held each tensor, or "" where none did.
    uploaded: dict[str, list[str]] = field(default_factory=dict)
    obstacles: list[str] = field(default_factory=list)  # to a CUDA graph, each with its own line


@dataclass
class Upload:
    """A call of the user's that copies a tensor to the GPU."""

    site: Site
    is_pinned: bool
    is_of_a_tensor: bool  # and not of a batch whose own `to` may take no further arguments


@dataclass
class Inventory:
    """All that a survey found."""

    on_gpu: bool = False
    modes: dict[str, bool] = field(default_factory=dict)  # torch's global settings, such as "cudnn.benchmark"
    # The user's lines that are running as one step ends and the next begins, innermost first.
    stepping_lines: list[tuple[str, int]] = field(default_factory=list)
    files: list[str] = field(default_factory=list)  # of the user's, that have been imported
    datasets_can_be_shared: bool = (
        True  # among workers: all that were read, as a DataLoader's `can_be_shared` says
    )
    calls: list[Call] = field(default_factory=list)
    models: list[Model] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    uploads: list[Upload] = field(default_factory=list)

    def making(self, *classes: str) -> list[Call]:
        """Return the calls that made an object of one of these classes, each named as "package.Class"."""
        return [call for call in self.calls if not set(classes).isdisjoint(call.made)]

    @property
    def compiling(self) -> list[Call]:
        """The calls by which the script uses torch.compile already."""
        compiling = ("torch.compile", "torch.nn.modules.module.Module.compile")
        return [
            call for call in self.calls if call.function in compiling or call.settings.get("torch_compile")
        ]
