"""Finding the `swift` commands in a script, or in text around a pasted one. Nothing is ever run.

shlex would do for plain words, but it cannot say whether a `$` was quoted, and it gives up at prose with an apostrophe.
"""

import ast
import operator
import re
from contextlib import suppress
from dataclasses import dataclass

from grpo_core.errors import InputError

UNKNOWN = "\0"  # Stands in a word, on both sides of the source, for what only running the script would tell.
MAX_EXPANDED_CHARACTERS = 1 << 18

_COMMAND = re.compile(r"(?:^|[/.])swift(?:[/.]cli[/.](rlhf|rollout|deploy)(?:\.py)?)?$")
_WORTH_READING = re.compile(
    r"[ \t\xa0]*(?:\$ )?(?:--\w|(?:export|local|readonly|declare) |\w+\+?=|(?:\S*/)?(?:torchrun|python[\d.]*) "
    r"|[^#\n`]*\b(?:swift|megatron)(?:[ \t\xa0]++\w+)?(?:[ \t\xa0]*+(?:\\|\"?\$)|[\s\xa0]*+--))"
)
_BLOCK_BEGINS = re.compile(
    r"[ \t]*(?:if\s+(?:\[|test\b|!|\(\()|case\s.*\sin[ \t]*$|(?:for|while|until)\s.*;\s*do\b|do$)", re.M
)
_BRANCH_ENDS = re.compile(r"[ \t]*(?:(?P<last>fi|esac|done)[ \t]*(?:$|[;#])|else[ \t]*$|elif\s|;;)", re.M)
_ASSIGNMENT = re.compile(r"(\w+)(\+?)=(.*)", re.DOTALL)
_PIECE = re.compile(
    r"""(?P<joint>\\[ \t\xa0]*(?:\n|\Z)|\\[ \t]+\#.*\n?) | (?P<space>[ \t\xa0]+) | (?P<end>\n|\Z) | '(?P<single>[^']*)'
      | "(?P<double>(?:[^"\\]|\\[\s\S])*+)" | \\(?P<escaped>.) | (?P<redirect>&?[<>]+&?) | (?P<operator>[;&|]+)
      | (?P<variable>\$\{[^}\n]{0,999}+\}|\$\((?:[^()]|\((?:[^()]|\([^()]*\))*+\))*+\)|\$[\w@*]\w*|`[^`]*`)
      | (?P<bracket>[()]) | (?P<plain>[^\s\\'"$`;&|<>()]+|[^'"])""",
    re.VERBOSE,
)
_IN_QUOTES = re.compile(r'\\([$`"\\\n])|(\$\{[^}\n]{0,999}+\}|\$\([^)]{0,999}+\)+|\$[\w@*]\w*|`[^`]*`)')
_ARITHMETIC = re.compile(r"\$\(\((.{1,200})\)\)|\$\(expr (.{1,200})\)")
_OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.floordiv}
_VARIABLE = re.compile(r"\$\{?(\w+)(?:\[[@*]\]|:?[-=](.*))?\}|\$(\w+)", re.DOTALL)


@dataclass
class Command:
    name: str  # rlhf, rollout or deploy.
    line: int
    words: list[str]
    environment: dict[str, str]


def find_commands(text: str) -> list[Command]:
    if UNKNOWN in text:
        raise InputError("it is not text. Give a shell script or a pasted command.")
    return _Script(text).commands


class _Script:
    def __init__(self, text: str) -> None:
        self._text, self._at, self._budget = text, 0, MAX_EXPANDED_CHARACTERS
        self._variables: dict[str, list[str]] = {}
        self._before_blocks: list[dict[str, list[str]]] = []
        self.commands: list[Command] = []
        self._open: Command | None = None  # The one that a line of flags would belong to, had it lost its backslash.
        self._line, self._counted = 1, 0
        while self._at < len(text):
            self._line, self._counted = self._line + text.count("\n", self._counted, self._at), self._at
            self._follow_blocks()
            if _WORTH_READING.match(text, self._at):
                self._read_line()
            else:
                self._skip_line()

    def _follow_blocks(self) -> None:
        """We cannot tell which branch a script takes, so what one assigns is known only inside it."""
        if _BLOCK_BEGINS.match(self._text, self._at):
            self._before_blocks.append(dict(self._variables))
        elif self._before_blocks and (ending := _BRANCH_ENDS.match(self._text, self._at)):
            before = self._before_blocks.pop() if ending["last"] else self._before_blocks[-1]
            for name in [name for name, value in self._variables.items() if value != before.get(name)]:
                self._variables[name] = [f"{UNKNOWN}${name}{UNKNOWN}"]

    def _skip_line(self) -> None:
        end = self._text.find("\n", self._at) + 1 or len(self._text)
        line, self._at = self._text[self._at : end].strip(), end
        if line.strip("\\") and not line.startswith("#"):  # The flags that continue it are another program's.
            self._open = Command("", self._line, [], {}) if line.endswith("\\") else None

    def _read_line(self) -> None:
        words: list[str] = []
        word: str | None = None
        array: list[str] | None = None  # The words before NAME=( while its items are read.
        is_target = False
        while piece := _PIECE.match(self._text, self._at):
            self._at, kind = piece.end(), str(piece.lastgroup)
            if kind == "plain" and word is None and piece[0].startswith("#"):
                self._at = self._text.find("\n", piece.start()) % (len(self._text) + 1)
            elif kind in ("plain", "single", "escaped") or (kind == "bracket" and array is None and not _opens(word)):
                word = (word or "") + piece[kind]
            elif kind == "double" and not re.fullmatch(r"\$\{\w+\[@\]\}", piece[kind]):
                word = (word or "") + self._quoted(piece[kind])
            elif kind in ("variable", "double"):
                value = self._value(piece[kind])
                is_split = kind == "variable" and not _ASSIGNMENT.match(word or "") and UNKNOWN not in "".join(value)
                for index, part in enumerate(" ".join(value).split() if is_split else value):
                    words, word = ([*words, word or ""], part) if index else (words, (word or "") + part)
            elif (
                kind == "joint" and word is not None and not re.match(r"\s|--|\Z", self._text[self._at : self._at + 2])
            ):
                continue
            else:
                if word is not None and not is_target and not (kind == "redirect" and word.isdecimal()):
                    words.append(word)
                is_target, word = kind == "redirect" or (is_target and word is None), None
                if kind == "bracket" and array is None:
                    array, words = words, []
                elif kind == "bracket" and array is not None:
                    name = array.pop()
                    earlier = self._variables.get(name.rstrip("+="), []) if name.endswith("+=") else []
                    self._variables[name.rstrip("+=")] = earlier + words
                    words, array = array, None
                elif kind == "operator" or (kind == "end" and (array is None or not piece[0])):
                    self._take(words)
                    if kind == "end":
                        return
                    words, self._open = [], None
        raise InputError(f"the command at line {self._line} has a quote that is never closed. Close it.")

    def _quoted(self, text: str) -> str:
        return _IN_QUOTES.sub(lambda match: match[1].strip("\n") if match[1] else " ".join(self._value(match[2])), text)

    def _value(self, source: str) -> list[str]:
        if (arithmetic := _ARITHMETIC.fullmatch(source)) and (result := self._computed(arithmetic[1] or arithmetic[2])):
            return [result]
        match = _VARIABLE.fullmatch(source)
        name, default = (match[1] or match[3], match[2]) if match else ("", None)
        value = self._variables.get(name) or {"HOME": ["~"], "PWD": ["."]}.get(name)
        if default is not None and not "".join(value or []):
            value = [self._quoted(default.strip("\"'"))] if "${" not in default else None
        value = value or ([] if name in self._variables else [f"{UNKNOWN}{source}{UNKNOWN}"])
        self._budget -= sum(map(len, value)) + len(value)
        if self._budget < 0:
            raise InputError(f"its variables expand to over {MAX_EXPANDED_CHARACTERS:,} characters. Write them out.")
        return value

    def _computed(self, text: str) -> str | None:
        """Scripts often divide a batch by their processes. Whole numbers and the four operations are worked out."""

        def value(node: ast.expr) -> int:
            match node:
                case ast.Constant(int(number)):
                    return number
                case ast.Name(name):
                    return int("".join(self._variables[name]))
                case ast.BinOp(left, operation, right):
                    return _OPERATIONS[type(operation)](value(left), value(right))
            raise ValueError(text)

        with suppress(SyntaxError, ValueError, KeyError, ArithmeticError):
            if abs(result := value(ast.parse(re.sub(r"[${}\\]", "", text).strip(), mode="eval").body)) < 1 << 63:
                return str(result)
        return None

    def _take(self, words: list[str]) -> None:
        if words and words[0].startswith("--"):
            if self._open is None and self.commands:
                raise InputError(f"line {self._line} has flags, and no command above it. Join it to one, or remove it.")
            if self._open:
                self._open.words += words
            return
        self._open = None
        place = next((index for index, word in enumerate(words) if _COMMAND.search(word)), len(words))
        assigned = {}
        for name, plus, value in (match.groups() for word in words[:place] if (match := _ASSIGNMENT.fullmatch(word))):
            assigned[name] = ["".join([*(self._variables.get(name, []) if plus else []), value])]
        if "megatron" in words[:1] or (place == len(words) and "megatron rlhf" in " ".join(words)):
            raise InputError(f"line {self._line} trains with Megatron, which has no counterpart here.")
        if place == len(words):
            if all(
                _ASSIGNMENT.fullmatch(word) or word in ("export", "local", "readonly", "declare", "$") for word in words
            ):
                self._variables |= assigned
            return
        module = _COMMAND.search(words[place])
        name, *rest = [module[1], *words[place + 1 :]] if module and module[1] else words[place + 1 :] or [""]
        environment = {key: " ".join(value) for key, value in (self._variables | assigned).items()}
        for option, count in re.findall(r"--(nproc[-_]per[-_]node|nnodes)[= ](\S+)", " ".join(words[:place])):
            environment[option.upper().replace("-", "_")] = count
        self._open = Command(name, self._line, rest, environment)
        if name in ("rlhf", "rollout", "deploy"):
            self.commands.append(self._open)


def _opens(word: str | None) -> bool:
    return bool(word and re.fullmatch(r"\w+\+?=", word))
