"""Record what a running script's steps have computed: losses, weights, optimizers, variables and scores."""

import gc
import itertools
import re
import sys
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import wraps
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, SequentialSampler

from slowcase.hosting.loops import Place
from slowcase.racing.checking import precision
from slowcase.racing.staging import arrays, trees
from slowcase.remedies.scripts import variables
from slowcase.remedies.scripts.variables import Variable
from slowcase.remedies.trajectories import OTHER_SUMS, OUTPUT, SETTING, STATE, Part, Parts, part_of, update_of

LOSS = "the loss"
UPDATE_OF = "the update of "
WRAPPERS = ("OptimizedModule", "DistributedDataParallel", "DataParallel")
WRAPPED = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")
MOST_SCORES = 2048  # tokens whose scores are kept until the next moment
Groups = list[dict[str, Any]]  # copies of an optimizer's


@dataclass
class Moment:
    """A script's state at the end of one step."""

    parts: Parts = field(default_factory=dict)
    # The first step alone has these three: every weight's shape in order, the parameters that it began with,
    # and their gradients.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    weights: Parts = field(default_factory=dict)
    gradients: Parts = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)
    # The scores that `generate` chose each token from, and the best token, by a digest of those before it.
    scores: dict[int, tuple[Part, int]] = field(default_factory=dict)
    chances: dict[str, float] = field(
        default_factory=dict
    )  # that shape its random numbers: dropout, shuffling
    random_states: list[int] = field(default_factory=list)
    workers: int = 0  # of the DataLoader that has most
    batches: int = 0  # that workers have delivered


def after_calls(holder: type, name: str, listener: Callable[..., None]) -> None:
    """Have `listener` called after each call of a method, with its result and its positional arguments."""
    method = getattr(holder, name)

    @wraps(method)
    def calling(*arguments: Any, **options: Any) -> Any:
        result = method(*arguments, **options)
        if not torch.compiler.is_compiling():
            listener(result, *arguments)
        return result

    setattr(holder, name, calling)


class Models:
    """Every module that the script makes, in order."""

    def __init__(self) -> None:
        self._made: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        self._numbers = itertools.count()
        for method in ("__init__", "__setstate__"):  # the second makes a deep copy, as for an EMA
            after_calls(nn.Module, method, self._add)

    def _add(self, _: None, module: nn.Module, *__: Any) -> None:
        self._made[next(self._numbers)] = module

    def named(self) -> dict[str, nn.Module]:
        """Return the outermost modules that have weights, each named by its class, and all their parts."""
        gc.collect()
        modules = [module for module in self._made.values() if type(module).__name__ not in WRAPPERS]
        modules = [module for module in modules if hasattr(module, "_modules")]
        inner = {id(part) for module in modules for part in itertools.islice(module.modules(), 1, None)}
        named: dict[str, nn.Module] = {}
        counts = Counter[str]()
        for module in modules:
            if id(module) not in inner and next(module.parameters(), None) is not None:
                inner.add(id(module))
                kind = type(module).__name__
                counts[kind] += 1
                prefix = kind if counts[kind] == 1 else f"{kind} {counts[kind]}"
                for path, part in module.named_modules(prefix=prefix):
                    named[WRAPPED.sub("", f"{path}.")[:-1]] = part
        return named


def _numbers_in(values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        for path, leaf, _, _ in trees.walk(value) if key != "params" else ():
            if isinstance(leaf, int | float | torch.Tensor) and not isinstance(leaf, bool):
                yield trees.label(key, path), leaf


class Recorder:
    """Collects what goes into each Moment. Its methods that are called within a step leave the GPU alone."""

    def __init__(self) -> None:
        self.is_on = True
        self.batches = 0
        self._models = Models()
        self._modules: dict[str, nn.Module] = {}
        self._weights: dict[str, torch.Tensor] = {}
        self._start: Parts = {}
        self._gradients: Parts = {}
        self._groups: dict[Optimizer, Groups] = {}
        self._losses: dict[int, list[torch.Tensor]] = defaultdict(list)  # by step
        self._scores: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._chances: dict[str, float] = {}
        self._workers = 0
        after_calls(DataLoader, "__iter__", self._note_loader)

    @property
    def has_begun(self) -> bool:
        """Whether it has the weights that the first step starts from."""
        return bool(self._modules or self._weights)

    def _note_loader(self, _: Any, loader: DataLoader[Any]) -> None:
        self._workers = max(self._workers, loader.num_workers)
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        self._chances.setdefault(
            "the first DataLoader's shuffling", float(type(sampler) is not SequentialSampler)
        )

    def _note_scores(self, scores: torch.Tensor, _: Any, tokens: torch.Tensor, *__: Any) -> None:
        if self.is_on and len(self._scores) < MOST_SCORES:
            self._scores.append((tokens, scores))

    def begin(self) -> None:
        """Record the weights as they are before the first step changes them, and their gradients."""
        self._modules = self._models.named()
        for path, module in self._modules.items():
            own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
            self._add_weights({f"{path}.{name}": weight for name, weight in own})
        if generation := sys.modules.get("transformers.generation.logits_process"):
            after_calls(generation.LogitsProcessorList, "__call__", self._note_scores)

    def _add_weights(self, weights: dict[str, torch.Tensor]) -> None:
        known = set(map(id, self._weights.values()))
        for name, weight in weights.items():
            if (
                id(weight) not in known
                and arrays.is_dense_tensor(weight)
                and not (weight.is_meta or nn.parameter.is_lazy(weight))
            ):
                self._weights[name] = weight
                self._start[name] = part_of(STATE, weight)
                if weight.is_leaf and weight.grad is not None and arrays.is_dense_tensor(weight.grad):
                    self._gradients[name] = part_of(STATE, weight.grad)

    def knows(self, optimizer: Optimizer) -> bool:
        """Say whether it has been given that optimizer."""
        return optimizer in self._groups

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """Take in an optimizer that is about to make its first step, and its weights that no module holds."""
        self._groups[optimizer] = []
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        owner = f"optimizer {len(self._groups)}"
        self._add_weights({f"weight {number} of {owner}": each for number, each in enumerate(weights, 1)})

    def note_step(self, optimizer: Optimizer, is_checked: bool) -> None:
        """Keep the settings that an optimizer has just stepped with, before a scheduler changes them."""
        self._groups[optimizer] = [
            group | {"lr": group["lr"].clone()} if torch.is_tensor(group.get("lr")) else dict(group)
            for group in optimizer.param_groups
        ]
        if is_checked:
            self._note_dropout()

    def _note_dropout(self) -> None:
        for path, module in self._modules.items():
            if "Dropout" in type(module).__name__ and "p" in vars(module):
                self._chances[f"the dropout of {path}"] = float(vars(module)["p"]) if module.training else 0.0

    def note_loss(self, step: int, loss: torch.Tensor) -> None:
        """Keep a loss that has been passed backward in that step."""
        self._losses[step].append(loss.clone())

    def settings(self) -> Parts:
        """Return each setting as one part, with a value for each weight. So their grouping does not count."""
        order = {id(weight): number for number, weight in enumerate(self._weights.values())}
        values: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for group in itertools.chain.from_iterable(self._groups.values()):
            trained = [
                order[id(each)] for each in group["params"] if id(each) in order and each.requires_grad
            ]
            for key, value in _numbers_in(group):
                values[key] += zip(trained, itertools.repeat(float(value)), strict=False)
        return {
            f"the optimizer's {key}": part_of(
                SETTING,
                torch.tensor([value for _, value in sorted(pairs)], dtype=torch.float64, device="cpu"),
            )
            for key, pairs in values.items()
        }

    def _optimizer_states(self) -> Parts:
        parts = {}
        for name, weight in self._weights.items():
            for optimizer in self._groups:
                for key, value in _numbers_in(optimizer.state.get(weight, {})):
                    if not isinstance(value, torch.Tensor) or arrays.is_dense_tensor(value):
                        parts[f"the {key} of {name}"] = part_of(SETTING if key == "step" else STATE, value)
        return parts

    def _loss(self) -> Parts:
        """Return the loss of each step since the last moment. Several backward passes add up."""
        steps, self._losses = list(self._losses.values()), defaultdict(list)
        if not steps:
            return {}
        sums = torch.tensor([sum(map(float, losses)) for losses in steps], dtype=torch.float64, device="cpu")
        return {LOSS: part_of(OUTPUT, sums)._replace(epsilon=precision.coarsest(steps[0]))}

    def moment(self, place: Place | None, is_first: bool) -> Moment:
        """Record the state at the end of a step. `place` is the loop whose turn has ended, if any."""
        if not self._groups:
            self._note_dropout()
        moment = Moment(self._loss() | self.settings(), chances=dict(self._chances))
        moment.workers, moment.batches = self._workers, self.batches
        if is_first:
            moment.weights = {
                name: self._start[name]
                for name, weight in self._weights.items()
                if isinstance(weight, nn.Parameter)
            }
            moment.gradients = self._gradients
            moment.shapes = {name: part.shape for name, part in self._start.items()}
        for name, weight in self._weights.items():
            moment.parts[UPDATE_OF + name] = update_of(weight, self._start[name])
        moment.parts |= self._optimizer_states()
        moment.variables = variables.of_loop(place) if place else {}
        for tokens, scores in self._scores:
            best = zlib.crc32(scores.argmax(-1).cpu().numpy().tobytes())
            digest = zlib.crc32(tokens.cpu().contiguous().numpy().tobytes())
            moment.scores[digest] = part_of(OUTPUT, scores, OTHER_SUMS), best
        self._scores.clear()
        return moment
