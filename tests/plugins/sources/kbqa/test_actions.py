from hypothesis import given, settings
from hypothesis import strategies as st

from treeshot.plugins.sources.kbqa.actions import (
    EXECUTE_SPARQL,
    SEARCH_NODES,
    SEARCH_PATTERNS,
    Action,
    parse_action,
)

deterministic = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def test_parse_action_loose_formatting_is_accepted():
    query = 'SELECT ?e WHERE { ?e rdfs:label "A (b)" }'
    for reply in (
        f"ExecuteSPARQL({query})",
        f"**Action**: ExecuteSPARQL('{query}')\nObservation: kb:A (made up)\nAction: Done",
        f'Thought: Done searching.\nAction: ExecuteSPARQL(query="""\n{query}\n""")',
        f'Action: ExecuteSPARQL("{query}")',
    ):
        assert parse_action(reply) == Action(EXECUTE_SPARQL, query)
    assert parse_action("Action: SearchGraphPatterns('kb:A', hint='born')") == Action(
        SEARCH_PATTERNS, "kb:A", "born"
    )
    assert parse_action("I am not Done yet") is None


texts = st.lists(st.sampled_from([*"ab \"'\\(),\n?#<>é:", "Done", "Action:", SEARCH_NODES]), max_size=12).map(
    "".join
)


@deterministic
@given(st.sampled_from([SEARCH_NODES, SEARCH_PATTERNS, EXECUTE_SPARQL]), texts, texts)
def test_parse_action_any_action_round_trips(tool, argument, hint):
    action = Action(tool, argument, hint if tool == SEARCH_PATTERNS else "")
    assert parse_action(f"Action: {action}") == action
