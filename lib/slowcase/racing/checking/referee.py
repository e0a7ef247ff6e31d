"""The referee: checks each contender before it is timed, and again afterwards on fresh values."""

from collections.abc import Sequence

import torch

from slowcase.errors import UsageError
from slowcase.racing.checking import accuracy, poisoning, shortcuts
from slowcase.racing.checking.standard import UNSTEADY, Standard
from slowcase.racing.contender import Contender
from slowcase.racing.staging import arrays
from slowcase.racing.staging.answers import Answer
from slowcase.racing.staging.stage import Player, Stage
from slowcase.timing import Clock

MORE_DRAWS = 3  # for an answer of a few numbers, which can be right by chance
FINGERPRINT_ELEMENTS = 4096  # about how many of each part are kept, to recognize a cached answer
CHANGED_INPUTS = "it changed its inputs (declare that with inplace=)"
SAME_VALUES = "inputs() gives the same values every time, so a cached answer could go unnoticed"
Elected = tuple[str | None, object, Standard | None]  # the baseline's name, its answer, and their standard


def _fingerprint(answer: Answer) -> list[torch.Tensor]:
    """Return a sample of each part, by which the same answer is known again."""
    return [
        part.reshape(-1)[:: part.numel() // FINGERPRINT_ELEMENTS | 1].clone()
        for part in answer.parts.values()
    ]


def call_unchecked(contenders: Sequence[Contender], stage: Stage, clock: Clock) -> None:
    """Call each contender in place of the checks, to learn what must be put back after a call."""
    for contender in contenders:
        contender.entry.is_checked = False
        for _ in range(2):
            clock.wall(contender, stage.reset)
            stage.notice_changes()


class Referee:
    """The judge of one case of a race, which disqualifies each contender that is wrong.

    Call `check_before`, then time the contenders, then call `check_after`. With no `reference`, a contender
    is elected as the baseline.
    """

    def __init__(
        self,
        stage: Stage,
        clock: Clock,
        reference: Player | None,
        flops: float | None,
        tolerance: float | None,
    ) -> None:
        self.stage = stage
        self.clock = clock
        self.reference = reference
        self.flops = flops
        self.tolerance = tolerance
        self._first_answers: dict[str, list[torch.Tensor]] = {}  # their fingerprints, by contender
        self._elected: str | None = None  # the contender that stands in for a reference
        self._lasting: dict[str, list[torch.Tensor]] = {}  # the outputs that a contender's calls share

    def check_before(self, contenders: Sequence[Contender]) -> None:
        """Check each contender on the inputs that it will be timed on."""
        self._lasting = {contender.name: self._lasting_outputs(contender) for contender in contenders}
        if self.reference and self.stage.state.has_new_optimizers:
            self._ask_reference()
        self._check(contenders, fresh=False)

    def check_after(self, contenders: Sequence[Contender]) -> None:
        """Check each contender again on fresh values, and look for cached answers and ignored inputs."""
        notes = ["an unknown contender changed the inputs during timing"] if self.stage.repair() else []
        form = self.stage.inputs.form
        differs = self.stage.renew()
        if not differs:
            notes.append(SAME_VALUES)
        elif form == self.stage.inputs.form:  # new shapes or objects may well make a call slow
            shortcuts.catch_memos(contenders, self.stage, self.clock, CHANGED_INPUTS)
        baseline = self._check(contenders, fresh=differs)
        if differs and baseline and self.tolerance is None:
            for _ in range(MORE_DRAWS):
                self.stage.renew()
                self._check(contenders, fresh=True)
            shortcuts.catch_ignored_inputs(contenders, self.stage, baseline)
        for contender in contenders:
            contender.note(*notes, *self.stage.inputs.notes)

    def _answer(self, contender: Contender) -> Answer | None:
        """Call the contender and return its answer, or None if it is out of the race or now drops out."""
        if not contender.ok:
            return None
        self.stage.reset()
        self.clock.synchronize()
        answer = None
        with contender.blamed():
            returned = contender.player.call(*self.stage.args)
            self.clock.synchronize()
            answer = self.stage.answer(contender.player, returned)
        if not answer:
            self.stage.state.look()  # it may have got half way
        if self.stage.repair():
            contender.disqualify("wrong", CHANGED_INPUTS)
        return answer if contender.ok else None

    def _lasting_outputs(self, contender: Contender) -> list[torch.Tensor]:
        """Return the outputs that two calls share, and that so are the user's: a buffer, say, or a table."""
        answers = list(filter(None, (self._answer(contender) for _ in range(2))))
        if len(answers) < 2:
            return []  # in doubt, its outputs are spared
        spans = poisoning.spans(answers[0].returned.values())
        lasting = [output for output in answers[1].returned.values() if arrays.overlaps(output, spans)]
        poisoning.discard(answers, spared=[*self.stage.spans, *poisoning.spans(lasting)])
        return [output for output in lasting if not arrays.overlaps(output, self.stage.spans)]

    def _is_unmoved(self, contender: Contender, now: Sequence[torch.Tensor]) -> bool:
        """Say whether this fingerprint is that of the contender's first right answer."""
        before = self._first_answers.get(contender.name)
        return before is not None and all(map(arrays.same_bits, before, now))

    def _judge(self, contender: Contender, standard: Standard, fresh: bool) -> None:
        """Disqualify the contender unless it meets the standard. `fresh` says that the inputs are new.

        It is called twice: the second call gets the memory that the first one's poisoned output left behind.
        """
        fault = None
        lasting = self._lasting[contender.name]
        with poisoning.undone(lasting):
            for _ in range(2):
                answer = self._answer(contender)
                if not answer:
                    return
                fingerprint = _fingerprint(answer)
                verdict = standard.judge(contender.player, answer)
                if verdict.fault and fresh and not fault and self._is_unmoved(contender, fingerprint):
                    contender.disqualify("wrong", "a cached answer: new input values gave the old output")
                elif not verdict.fault:
                    self._first_answers.setdefault(contender.name, fingerprint)
                    contender.note(*verdict.notes)
                    if contender.player is standard.baseline and not verdict.is_identical:
                        contender.note(UNSTEADY)
                fault = verdict.fault or fault
                answers = [answer]
                del answer  # so that emptying the list frees the outputs
                poisoning.discard(answers, spared=self.stage.spans, lasting=poisoning.spans(lasting))
        if fault:
            against = f" (with no reference=, {self._elected!r} is taken as right)" if self._elected else ""
            contender.disqualify("wrong", f"after timing, {fault}{against}" if fresh else fault + against)

    def _check(self, contenders: Sequence[Contender], fresh: bool) -> Player | None:
        """Judge all the contenders, and return the baseline if its answer is only a few numbers."""
        # `original` stays alive, or a contender that writes nothing could be handed the right answer.
        self._elected = None
        self._elected, original, standard = (
            self._ask_reference() if self.reference else self._elect(contenders, fresh)
        )
        if not standard:
            return None
        for contender in contenders:
            if contender.ok and contender.name != self._elected:
                self._judge(contender, standard, fresh)
        del original
        is_small = all(part.numel() < accuracy.FEW for part in standard.wanted.values())
        return standard.baseline if is_small and not standard.expected.is_random else None

    def _ask_reference(self) -> Elected:
        """Call the reference, and make its answer the standard."""
        assert self.reference
        self.stage.reset()
        try:
            returned = self.reference.call(*self.stage.args)
            self.clock.synchronize()
            answer = self.stage.answer(self.reference, returned)
        except Exception as error:
            error.add_note("This came from the race's reference.")
            raise
        standard = Standard(self.stage, self.reference, answer, self.flops, self.tolerance)
        if self.stage.repair():
            raise UsageError(f"The reference cannot be used: {CHANGED_INPUTS}.")
        return None, answer, standard

    def _elect(self, contenders: Sequence[Contender], fresh: bool) -> Elected:
        """With no reference, trust the first contender that gives a sound and repeatable answer."""
        suspect = None  # the first whose answer did not move with the inputs, in case there is no better
        for contender in contenders:
            answer = self._answer(contender)
            if not answer:
                continue
            unmoved = fresh and self._is_unmoved(contender, _fingerprint(answer))
            standard = Standard(self.stage, contender.player, answer, self.flops, self.tolerance)
            self._judge(contender, standard, fresh=False)
            has_nan = any(accuracy.has_nan(part) for part in standard.wanted.values())
            if has_nan and not any(map(accuracy.has_nan, self.stage.inputs.tensors)):
                reason = "its output has NaN or was never written (pass a reference to allow NaN)"
                contender.disqualify("wrong", reason)
            if contender.ok and not unmoved:
                return contender.name, answer, standard
            if contender.ok and not suspect:
                suspect = contender.name, answer, standard
        return suspect or (None, None, None)
