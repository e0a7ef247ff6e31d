"""Everything that one case's calls work on, put back before each of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from slowcase.errors import UsageError, first_line
from slowcase.gpu import devices
from slowcase.racing.staging import answers, arrays, calling, state, trees
from slowcase.racing.staging.answers import GRADIENT, Answer
from slowcase.racing.staging.calling import Function
from slowcase.racing.staging.inputs import Inputs
from slowcase.racing.staging.keeper import FirstCall, Keeper
from slowcase.racing.staging.randomness import RandomState
from slowcase.racing.staging.sightings import Sorter, Value
from slowcase.racing.staging.uses import Uses


@dataclass(eq=False)
class Player:
    """A contender or the reference. `call` takes the stage's arguments."""

    function: Function
    call: Function
    uses: Uses = field(default_factory=Uses)
    first_call: FirstCall = field(default_factory=FirstCall)


class Ruined(RuntimeError):
    """A player's first call has left the GPU unusable. The arguments are its number and its error."""


def _places(array: Any) -> set[int]:
    """Return the address of each allocation behind an array."""
    return {arrays.address(part) for part in arrays.parts(array) if part.numel()}


def _with_gradients(result: Any) -> tuple[Any, dict[str, Any]]:
    """Return what a call itself returned, and its gradients, which are empty without a backward pass."""
    return result if isinstance(result, calling.Differentiated) else (result, {})


class Stage:
    """One case's inputs, models and random state, and the players that are called on them.

    `make` draws the inputs. For each call, `reset` the stage, call a player with `args`, and pass the result
    to `answer`. Do all that inside `in_use`, which leaves the user's objects as they were.

    Making a stage calls each function once, to learn what it uses. That is the call that compiles.
    """

    def __init__(
        self,
        make: Callable[[], Any],
        functions: Sequence[Function],
        inplace: Sequence[int | str] = (),
        setup: Function | None = None,
        backward: bool = False,
        device: torch.device | None = None,
    ) -> None:
        self._make = make
        self._inplace = inplace
        self._setup = setup
        self._backward = backward
        self.players = [Player(function, function) for function in functions]
        self._setups_uses = Uses()
        self._made_trainable: list[torch.Tensor] = []
        self._draws_numbers = False  # whether any call has been seen to draw random numbers
        self._after_setup: RandomState | None = None
        self._adopt(self._draw())
        self._keeper = Keeper(keeps_variables=False)
        try:
            for player in self.players:
                self._watch_first_call(player, device)
        except BaseException:
            self._close_after_an_error()
            raise
        self._keeper.hand_over()
        self._save_state()

    def _draw(self) -> tuple[Any, ...]:
        made = self._make()
        return made if isinstance(made, tuple) else (made,)

    def _adopt(self, args: tuple[Any, ...]) -> None:
        """Make these arguments the inputs, and work out how the players and the setup take them."""
        self.args = args
        self.inputs = Inputs(args, self._inplace)
        if self._backward:
            self._make_trainable()
        leaves = [
            node.value for node in self.inputs.nodes if node.is_leaf and not arrays.is_array(node.value)
        ]
        self._given = Sorter().sort(Value("input", leaf) for leaf in leaves).uses
        self._save_state()
        styles = calling.by_keyword([player.function for player in self.players], args)
        for player, by_keyword in zip(self.players, styles, strict=True):
            player.call = calling.WithKeywords(player.function) if by_keyword else player.function
            if self._backward:
                player.call = calling.WithBackward(player.call, partial(self._variables, player))
        self._prepare = self._setup and calling.as_hook(self._setup, args)

    def _save_state(self) -> None:
        uses = [self._given, *(player.uses for player in self.players), self._setups_uses]
        self.state = state.State(uses, self.inputs.nodes)
        self._generators = [generator for used in uses for generator in used.generators]
        self.random = RandomState(self._generators)

    def _watch_first_call(self, player: Player, device: torch.device | None) -> None:
        """Call the player once to learn what it uses, and put back what that call changed."""

        def call(uses: Uses) -> object:
            player.uses = uses
            weights = (weight.device for module in uses.modules for weight in module.parameters())
            candidates = (
                [device] if device else [*(tensor.device for tensor in self.inputs.tensors), *weights]
            )
            gpu = next((candidate.index for candidate in candidates if candidate.type == "cuda"), None)
            with devices.made_current(gpu):
                return player.call(*self.args)

        if self._setup:
            prepared = self._keeper.watch(self._setup, lambda _: self._run_setup())
            if prepared.error:
                raise prepared.error
            self._setups_uses = prepared.uses
        player.first_call = self._keeper.watch(player.function, call)
        # The modules among the inputs are not the player's own: other inputs may take their place.
        given = {id(module) for root in self._given.modules for module in root.modules()}
        player.uses.modules = [module for module in player.uses.modules if id(module) not in given]
        try:
            self._keeper.restore_tensors()
            self.inputs.repair()
            self.inputs.reset()
            self.state.close()
        except RuntimeError as error:
            raise Ruined(self.players.index(player), player.first_call.error or error) from error

    def _run_setup(self) -> None:
        assert self._prepare
        try:
            self._prepare(*self.args)
        except Exception as error:
            raise UsageError(f"The race's setup raised {first_line(error)}") from error

    def _variables(self, player: Player) -> dict[str, torch.Tensor]:
        """Return the tensors that the player's backward pass gives gradients for."""
        return {name: tensor for name, tensor in self.owned(player).items() if tensor.requires_grad}

    def _make_trainable(self) -> None:
        """Make the inputs of real-valued data require gradients, unless some input does already."""
        tensors = [array for array in self.inputs.arrays.values() if arrays.is_dense_tensor(array)]
        if not any(tensor.requires_grad for tensor in tensors):
            self._made_trainable = [
                tensor.requires_grad_() for tensor in tensors if calling.holds_measurements(tensor)
            ]

    def owned(self, player: Player) -> dict[str, Any]:
        """Return the tensors that the player is given or uses, by name."""
        held = {
            self.inputs.label(node.path): node.value
            for node in self.inputs.nodes
            if arrays.is_array(node.value)
        }
        given = {f"the input's {name}": tensor for name, tensor in state.named_tensors(self._given).items()}
        known = {id(tensor) for tensor in (*held.values(), *given.values())}
        used = {
            name: tensor
            for name, tensor in state.named_tensors(player.uses).items()
            if id(tensor) not in known
        }
        return {
            name: array for name, array in (held | given | used).items() if isinstance(array, torch.Tensor)
        }

    def weights(self, player: Player) -> list[torch.Tensor]:
        """Return the parameters of the modules that the player is given or uses."""
        modules = [*self._given.modules, *player.uses.modules]
        return [weight for module in modules for weight in module.parameters()]

    def memory(self, player: Player) -> list[torch.Tensor]:
        """Return the player's inputs and weights, as far as `restore` can put them back."""
        tensors = [
            *self.inputs.tensors,
            *(part for tensor in self.owned(player).values() for part in arrays.parts(tensor)),
        ]
        kept = self.inputs.snapshot.live.keys() | self.state.snapshot.live.keys()
        return [tensor for tensor in tensors if tensor.numel() and arrays.address(tensor) in kept]

    @property
    def devices(self) -> list[torch.device]:
        """The device of each input and weight, and a GPU for each player that replays a CUDA graph."""
        of_tensors = [tensor.device for tensor in (*self.inputs.tensors, *self.state.snapshot.tensors)]
        return of_tensors + [torch.device("cuda") for player in self.players if player.uses.has_graph]

    @property
    def needs_reset(self) -> bool:
        """Whether there is a setup to run, or anything that a call is known to change."""
        return bool(self._setup or self.inputs.written or self.state.is_changing)

    def reset(self) -> None:
        """Put back all that calls are known to change, and run the setup."""
        self.inputs.reset()
        self.state.reset()
        self.random.restore()
        if self._prepare:
            self._run_setup()
            self._after_setup = RandomState(self._generators)

    def reset_if_needed(self) -> None:
        """Reset no more than is needed. Between timed calls, needless work would cool the host's caches."""
        if self.needs_reset:
            self.reset()
        elif self._draws_numbers:
            self.random.restore()

    def restore(self, addresses: Iterable[int]) -> None:
        """Put back the memory at these addresses, which the caller has changed, and then reset."""
        chosen = set(addresses)
        for snapshot in (self.inputs.snapshot, self.state.snapshot):
            snapshot.restore(chosen & snapshot.live.keys())
        self.inputs.snapshot.rebind()
        self.reset()

    def notice_changes(self) -> None:
        """Look at what an unchecked call has changed, so that it is put back from now on."""
        self._draws_numbers |= self.random.has_moved()
        self.state.look()
        self.inputs.written |= self.inputs.snapshot.changed()
        self.inputs.snapshot.rebind()

    def answer(self, player: Player, result: Any) -> Answer:
        """Return the answer of the call that has just given `result`. It outlasts a reset."""
        result, gradients = _with_gradients(result)
        answer = answers.of_result(result)
        answer.is_random = (self._after_setup or self.random).has_moved()
        answer.hides_effects = player.uses.has_graph
        answer.inplace = list(self.inputs.inplace)
        self._draws_numbers |= answer.is_random
        changed = self.state.look() | self.inputs.snapshot.changed(self.inputs.written)
        self._add_effects(answer, player, changed, gradients)
        if not (answer.returned or answer.inplace or answer.effects or (changed and answer.hides_effects)):
            raise TypeError("it returned nothing, changed no model, and no input is declared with inplace=")
        if self.needs_reset:
            spans = self.spans
            answer.returned = {
                path: output.clone() if arrays.overlaps(output, spans) else output
                for path, output in answer.returned.items()
            }
        return answer

    def _add_effects(
        self, answer: Answer, player: Player, changed: set[int], gradients: dict[str, Any]
    ) -> None:
        """Enter in the answer what the call changed, what it left alone, and the gradients that it made."""
        owned = self.owned(player) | self._objects() | self.inputs.inplace
        if player.uses.has_graph:  # it may work on another's model
            for other in self.players:
                owned = {
                    name: tensor for name, tensor in self.owned(other).items() if _places(tensor) & changed
                } | owned
        trained = False
        before = self.state.snapshot.live.keys() | self.inputs.snapshot.live.keys()
        for name, value in owned.items():
            if _places(value) & changed or (_places(value) - before and arrays.is_writable(value)):
                answer.effects[name] = arrays.values_of(value).clone()
                trained |= getattr(value, "requires_grad", False)
            elif arrays.is_dense(value):
                answer.untouched[name] = arrays.values_of(value)
        if not trained and not gradients:  # after an optimizer's step, they are the program's own affair
            leaves = {
                name: tensor
                for name, tensor in owned.items()
                if getattr(tensor, "requires_grad", False) and tensor.is_leaf
            }
            gradients = {
                name: tensor.grad for name, tensor in leaves.items() if self.state.is_new(tensor, changed)
            }
        for name, gradient in gradients.items():
            if gradient is not None:
                answer.effects[GRADIENT + name] = arrays.values_of(gradient).clone()

    def answer_again(
        self, player: Player, like: Answer, context: AbstractContextManager[Any] | None = None
    ) -> Answer:
        """Call the player on whatever the memory now holds, inside `context`, and return its answer.

        The answer has the parts of `like`, and holds only until a reset.
        """
        with context or nullcontext():
            result = player.call(*self.args)
        result, gradients = _with_gradients(result)
        answer = answers.of_result(result)
        owned = self.owned(player) | self._objects() | self.inputs.inplace
        for label in like.effects:
            name = label.removeprefix(GRADIENT)
            if name == label:
                value = owned.get(name)
            else:
                value = gradients.get(name, getattr(owned.get(name), "grad", None))
            if value is not None:
                answer.effects[label] = arrays.values_of(value)
        return answer

    def _objects(self) -> dict[str, Any]:
        """Return the arrays that objects among the inputs hold now."""
        if not any(node.in_object for node in self.inputs.nodes):
            return {}
        nodes = (node for node in trees.walk(self.args) if node.in_object and arrays.is_array(node.value))
        return {self.inputs.label(node.path): node.value for node in nodes}

    def repair(self) -> bool:
        """Undo undeclared changes of the inputs, and say if there were any that `setup` does not undo."""
        if not self._setup:
            return self.inputs.repair()
        self.reset()
        after = {
            address: self.inputs.snapshot.live[address].clone() for address in self.inputs.snapshot.changed()
        }
        moved = self.inputs.repair() and not after
        self.reset()
        return moved or not all(
            arrays.same_bits(self.inputs.snapshot.live[address], contents)
            for address, contents in after.items()
        )

    @property
    def spans(self) -> list[range]:
        """The memory that is the user's."""
        return list(map(arrays.span, (*self.inputs.tensors, *self.state.snapshot.live.values())))

    def renew(self) -> bool:
        """Take fresh inputs, and say whether they differ from the old."""
        self._put_back()
        args = self._draw()
        differs = self.inputs.take_values(args)
        if differs is None:  # they do not fit in the memory of the old
            self.state.close()
            self._release()
            was_changing = self.state.is_changing
            self._adopt(args)
            self.state.is_changing = was_changing
            return True
        self.random = RandomState(self._generators)
        return differs

    def renew_one(self, label: str) -> bool:
        """Renew one array alone, and say whether that could be done: the fresh inputs must fit the old."""
        self._put_back()
        differs = self.inputs.take_values(self._draw(), only=label)
        self.random = RandomState(self._generators)
        return differs is not None

    def _put_back(self) -> None:
        self.inputs.reset()
        self.state.look()
        self.state.reset()
        self.random.restore()

    def _release(self) -> None:
        """Undo `_make_trainable`."""
        for tensor in self._made_trainable:
            tensor.requires_grad_(False)
        self._made_trainable = []

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Leave the user's models as they were when the block ends, whatever ended the race."""
        try:
            with self._keeper.saving_late_optimizers():
                yield
        except BaseException:
            self._close_after_an_error()
            raise
        self._close()

    def _close_after_an_error(self) -> None:
        with suppress(RuntimeError):  # after a fault on the GPU, nothing can be put back
            self._close()

    def _close(self) -> None:
        try:
            self._keeper.restore()
            self.inputs.repair()
            self.inputs.reset()
            self.state.close()
            self.random.restore()
        finally:
            self._release()
