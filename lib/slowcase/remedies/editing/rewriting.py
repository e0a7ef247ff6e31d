"""Make the changes to a file's text. All else in it stays as it is, to the byte."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from slowcase.remedies.editing.changes import Changes, Extraction

Statement = Any  # LibCST's statements share no base class that has their `leading_lines`
Numbered = list[tuple[int, Statement]]  # with the line at which each began, or 0 if it is new
NO_SPACES = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
CHECKPOINTS_OWN = ("use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug")


def _blank_lines(count: int) -> list[cst.EmptyLine]:
    return [cst.EmptyLine(indent=False)] * count


def _leading_blanks(statement: Statement) -> int:
    lines = statement.leading_lines
    return next((number for number, line in enumerate(lines) if line.comment), len(lines))


def _after_blanks(statement: Statement, count: int) -> Statement:
    """Return the statement with at least that many blank lines before it and its comments."""
    missing = _blank_lines(max(0, count - _leading_blanks(statement)))
    return statement.with_changes(leading_lines=[*missing, *statement.leading_lines])


def _comments_only(statement: Statement) -> Statement:
    return statement.with_changes(leading_lines=statement.leading_lines[_leading_blanks(statement) :])


def _with_argument(call: cst.Call, argument: cst.Arg) -> cst.Call:
    """Add a last argument: on a line of its own, if the one before it has its own line and a comma."""
    if not call.args:
        return call.with_changes(args=[argument])
    *earlier, last = call.args
    opening = getattr(earlier[-1].comma, "whitespace_after", None) if earlier else call.whitespace_before_args
    closing = last.comma.whitespace_after if isinstance(last.comma, cst.Comma) else None
    if isinstance(opening, cst.ParenthesizedWhitespace) and isinstance(closing, cst.ParenthesizedWhitespace):
        between = closing.with_changes(indent=opening.indent, last_line=opening.last_line)
        uncommented = closing.with_changes(first_line=cst.TrailingWhitespace(), empty_lines=[])
        last = last.with_changes(comma=cst.Comma(whitespace_after=between))
        argument = argument.with_changes(comma=cst.Comma(whitespace_after=uncommented))
    else:
        argument = argument.with_changes(comma=last.comma, whitespace_after_arg=last.whitespace_after_arg)
        last = last.with_changes(
            comma=cst.MaybeSentinel.DEFAULT, whitespace_after_arg=cst.SimpleWhitespace("")
        )
    return call.with_changes(args=[*earlier, last, argument])


def _with_keyword(call: cst.Call, name: str, value: cst.BaseExpression) -> cst.Call:
    for argument in call.args:
        if argument.keyword and argument.keyword.value == name:
            return call.with_changes(
                args=[each.with_changes(value=value) if each is argument else each for each in call.args]
            )
    return _with_argument(call, cst.Arg(value, cst.Name(name), NO_SPACES))


def _called_directly(call: cst.Call) -> cst.Call:
    function, *arguments = call.args
    kept = [each for each in arguments if not (each.keyword and each.keyword.value in CHECKPOINTS_OWN)]
    if kept:
        kept[-1] = kept[-1].with_changes(comma=call.args[-1].comma)
    callee = function.value
    if isinstance(callee, cst.Lambda):
        callee = callee.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
    return call.with_changes(func=callee, args=kept)


class _Rewriter(cst.CSTTransformer):
    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, module: cst.Module, changes: Changes, imports_end: int) -> None:
        self._module = module
        self._changes = changes
        self._imports_end = imports_end
        self._lines = module.code.encode().splitlines()
        self._definitions: dict[int, dict[int, Statement]] = defaultdict(dict)  # by anchor and first line

    def _parsed(self, text: str) -> list[Statement]:
        """Parse new lines. They take the file's own indentation and line endings."""
        return list(cst.parse_module(f"{text}\n").body) if text else []

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.BaseExpression:
        end = self.get_metadata(PositionProvider, original_node).end
        column = len(self._lines[end.line - 1].decode()[: end.column].encode())
        for name, value in self._changes.keywords.get((end.line, column), {}).items():
            updated_node = _with_keyword(updated_node, name, cst.parse_expression(value))
        return (
            _called_directly(updated_node)
            if (end.line, column) in self._changes.direct_calls
            else updated_node
        )

    def _as_one(self, expression: cst.BaseExpression, is_among_others: bool) -> str:
        text = self._module.code_for_node(expression)
        return (
            f"({text})"
            if is_among_others and isinstance(expression, cst.Tuple) and not expression.lpar
            else text
        )

    def _call_of(self, moved: Numbered, extraction: Extraction) -> Statement:
        """Define a function of the statements, and return the one that calls it."""
        targets, results = list(extraction.outputs), list(extraction.results)
        call_blanks = _leading_blanks(moved[0][1])
        if extraction.returns_last_value:
            line, last = moved.pop()
            (small,) = last.body
            has_others = bool(extraction.outputs)
            results.append(self._as_one(small.value, has_others))
            targets += [self._as_one(each.target, has_others) for each in getattr(small, "targets", ())]
            (ending,) = self._parsed(f"return {', '.join(results)}")
            moved.append((line, last.with_changes(body=ending.body)))
        elif results:
            moved += [(0, ending) for ending in self._parsed(f"return {', '.join(results)}")]
        first, *others = (statement for _, statement in self._wrapped(moved))
        (definition,) = self._parsed(f"{extraction.header} pass")
        body = cst.IndentedBlock([_comments_only(first), *others])
        self._definitions[extraction.anchor][extraction.first] = definition.with_changes(body=body)
        (call,) = self._parsed(f"{', '.join(targets)} = {extraction.call}" if targets else extraction.call)
        return _after_blanks(call, call_blanks)

    def _extracted(self, block: Numbered) -> Numbered:
        for extraction in self._changes.extractions:
            inside = [
                index for index, (line, _) in enumerate(block) if extraction.first <= line <= extraction.last
            ]
            if inside and block[inside[0]][0] == extraction.first:
                span = block[inside[0] : inside[-1] + 1]
                call = self._call_of(
                    [each for each in span if each[0] not in extraction.deferred], extraction
                )
                deferred = [each for each in span if each[0] in extraction.deferred]
                block = [*block[: inside[0]], (0, call), *deferred, *block[inside[-1] + 1 :]]
        return block

    def _wrapped(self, block: Numbered) -> Numbered:
        for wrapping in self._changes.wrappings:
            inside = [
                index for index, (line, _) in enumerate(block) if wrapping.first <= line <= wrapping.last
            ]
            if inside and block[inside[0]][0] == wrapping.first:
                first, *others = (statement for _, statement in block[inside[0] : inside[-1] + 1])
                (wrapper,) = self._parsed(f"{wrapping.header} pass")
                body = cst.IndentedBlock([first.with_changes(leading_lines=[]), *others])
                wrapper = wrapper.with_changes(body=body, leading_lines=first.leading_lines)
                block = [*block[: inside[0]], (0, wrapper), *block[inside[-1] + 1 :]]
        return block

    def _rewritten(self, originals: Sequence[Statement], updated: Sequence[Statement], gap: int) -> Numbered:
        """Change one block. `gap` is the number of blank lines that go round a function in it."""
        lines = [self.get_metadata(PositionProvider, statement).start.line for statement in originals]
        block: Numbered = []
        blanks = 0  # that the next statement is to have before it
        for line, statement in self._wrapped(self._extracted(list(zip(lines, updated, strict=True)))):
            if line in self._changes.removed:
                blanks = max(blanks, _leading_blanks(statement))
                continue
            block += [(0, new) for new in self._parsed("\n".join(self._changes.before.get(line, ())))]
            for _, definition in sorted(self._definitions.pop(line, {}).items()):
                block.append((0, _after_blanks(definition, gap if block else 0)))
                blanks = gap
            block.append((line, _after_blanks(statement, blanks if block else 0)))
            block += [(0, new) for new in self._parsed("\n".join(self._changes.after.get(line, ())))]
            blanks = 0
        return block

    def leave_IndentedBlock(
        self, original_node: cst.IndentedBlock, updated_node: cst.IndentedBlock
    ) -> cst.BaseSuite:
        block = self._rewritten(original_node.body, updated_node.body, gap=1)
        return updated_node.with_changes(body=[statement for _, statement in block])

    def leave_Module(self, original_node: cst.Module, updated_node: cst.Module) -> cst.Module:
        block = self._rewritten(original_node.body, updated_node.body, gap=2)
        end = max(
            (index + 1 for index, (line, _) in enumerate(block) if 0 < line <= self._imports_end), default=0
        )
        statements = [statement for _, statement in block]
        setup = self._parsed("\n".join(self._changes.setup))
        if setup:
            setup[0] = _after_blanks(setup[0], 1)
        added = [*self._parsed("\n".join(self._changes.imports)), *setup]
        return updated_node.with_changes(body=[*statements[:end], *added, *statements[end:]])


def rewritten(source: bytes, changes: Changes, imports_end: int) -> bytes:
    """Return the source with the changes made. `imports_end` is the line of its last leading import."""
    wrapper = MetadataWrapper(cst.parse_module(source))
    return wrapper.visit(_Rewriter(wrapper.module, changes, imports_end)).bytes
