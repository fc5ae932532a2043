"""Build the prompt that requests an action from a model, and parse the reply."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from treeshot.plugins.sources.kbqa.search_state import DONE
from treeshot.types import Prompt, Turn

SEARCH_NODES = "SearchNodes"
SEARCH_PATTERNS = "SearchGraphPatterns"
EXECUTE_SPARQL = "ExecuteSPARQL"
MAX_ACTION_TOKENS = 256

_SYSTEM_PROMPT = f"""Answer the question from a knowledge graph. Reply with an optional thought and then one action.
{SEARCH_NODES}("name") finds entities.
{SEARCH_PATTERNS}("SPARQL that binds ?e", "hint") shows the relations of ?e that are most like the hint.
{EXECUTE_SPARQL}("SPARQL") runs a SELECT or an ASK. Put the answer in its first column.
{DONE} ends the search, once the last query has given the answer.
Use only entities and relations that you have been shown."""

_TOOL_CALL = re.compile(
    rf"\b({SEARCH_NODES}|{SEARCH_PATTERNS}|{EXECUTE_SPARQL})\s*\((.*)\)|^\W*({DONE})\b",
    re.DOTALL | re.MULTILINE,
)
_NEXT_SECTION = re.compile(r"\n\W*(?:Observation|Thought|Action)\W*:")
_STRING_LITERAL = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_HINT = re.compile(rf",\s*(?:\w+\s*=\s*)?({_STRING_LITERAL})\s*$")
_FREE_TEXT = re.compile(rf"<[^<>\s]*>|({_STRING_LITERAL}|#.*)|([?$]\w+)")


@dataclass(frozen=True, slots=True)
class Action:
    tool: str
    argument: str = ""
    hint: str = ""
    thought: str = field(default="", compare=False)

    def __str__(self) -> str:
        arguments = [self.argument, self.hint][: 1 + (self.tool == SEARCH_PATTERNS)]
        argument_list = ", ".join(json.dumps(text, ensure_ascii=False) for text in arguments)
        return DONE if self.tool == DONE else f"{self.tool}({argument_list})"

    @property
    def sanitised_text(self) -> str:
        """The action without search text, hint, strings, comments or variable names, which could leak the question."""
        variables: dict[str, str] = {}

        def mask_match(match: re.Match[str]) -> str:
            if match[2]:
                return variables.setdefault(match[2][1:], f"?x{len(variables)}")
            return "..." if match[1] else match[0]

        return (
            f"{self.tool}({'' if self.tool == SEARCH_NODES else _FREE_TEXT.sub(mask_match, self.argument)})"
        )


def build_action_regex(*, may_finish: bool) -> str:
    text = r'"([^"\\\n]|\\")+"'
    calls = rf"{SEARCH_NODES}\({text}\)|{SEARCH_PATTERNS}\({text}, {text}\)|{EXECUTE_SPARQL}\({text}\)"
    return rf"(Thought: [^\n]{{1,200}}\n)?Action: ({calls}{f'|{DONE}' * may_finish})"


def parse_action(reply: str) -> Action | None:
    """Return the first action in `reply`, or None. Tolerate loose quoting and hallucinated later steps."""
    before, *after = re.split(r"\bAction\W{0,2}:", reply, maxsplit=1)
    if not (call := _TOOL_CALL.search(_NEXT_SECTION.split(after[0])[0] if after else before)):
        return None
    thought = before.strip().removeprefix("Thought:").strip() if after else ""
    if call[3]:
        return Action(DONE, thought=thought)
    argument = call[2]
    hint = ""
    if call[1] == SEARCH_PATTERNS and (hint_match := _HINT.search(argument)):
        argument = argument[: hint_match.start()]
        hint = _unquote_argument(hint_match[1])
    return Action(call[1], _unquote_argument(argument), hint, thought)


def render_step(action: Action, observation: str) -> Prompt:
    thought = f"Thought: {action.thought}\n" if action.thought else ""
    return Turn("assistant", (f"{thought}Action: {action}",)), Turn("user", (f"Observation: {observation}",))


def build_initial_prompt(question: str, solved_questions: Sequence[tuple[str, str]]) -> Prompt:
    """Return a prompt of one worked example, `solved_questions` with their queries, and `question`."""
    query = (
        "SELECT DISTINCT ?answer WHERE { kb:bolt_nine kb:manufacturer ?x1 . ?x1 kb:headquarters ?answer . }"
    )
    done_turn = Turn("assistant", (f"Action: {DONE}",))
    pattern_search = Action(SEARCH_PATTERNS, "SELECT ?e WHERE { kb:bolt_nine kb:manufacturer ?e }", "based")
    similar_questions = [
        f"Similar question: {solved_question}\nIts query: {sparql}"
        for solved_question, sparql in solved_questions
    ]
    return (
        Turn("system", (_SYSTEM_PROMPT,)),
        Turn("user", ("Question: Where is the maker of the Bolt Nine based?",)),
        *render_step(Action(SEARCH_NODES, "Bolt Nine"), "kb:bolt_nine"),
        *render_step(Action(SEARCH_PATTERNS, "kb:bolt_nine", "maker"), "?e kb:manufacturer kb:orla_cycles"),
        *render_step(pattern_search, "?e kb:headquarters kb:ghent"),
        *render_step(Action(EXECUTE_SPARQL, query), "kb:ghent"),
        done_turn,
        Turn("user", (*similar_questions, f"Question: {question}")),
    )


def _unquote_argument(argument: str) -> str:
    argument = re.sub(r"^\w+\s*=\s*(?=[\"'`])", "", argument.strip())
    if not (quoted_match := re.fullmatch(r"(\"\"\"|'''|```|[\"'`])(.*)\1", argument, re.DOTALL)):
        return argument
    try:
        return str(json.loads(argument, strict=False))
    except ValueError:
        return quoted_match[2].strip()
