from tests.support.fakes import ScriptedModel

QUESTION = "Where does the guru of Ada Pike live?"
QUERY = "SELECT ?live WHERE { kb:ada_pike kb:mentor ?guru . ?guru kb:city ?live } # the guru"
PLAN = [
    'Thought: I need the guru.\nAction: SearchNodes("Ada Pike")',
    'Action: SearchGraphPatterns("kb:ada_pike", "guru")',
    f'Action: ExecuteSPARQL("{QUERY}")',
    "Action: Done",
]


def replay_plan(plan):
    def generate_reply(prompt, _):
        if "Yes or No" in prompt[-1].text:
            return "Yes"
        question_index = max(index for index, turn in enumerate(prompt) if QUESTION in turn.text)
        return plan[min((len(prompt) - question_index) // 2, len(plan) - 1)]

    return generate_reply


def score_history(prompt, _):
    return -30 + 10 * ("Lima" in prompt[-1].text)


async def test_llm_proposer_four_tools_return_query_without_leaking_question(start_kbqa):
    model = ScriptedModel(replay_plan(PLAN), score_history)
    [item] = (await (await start_kbqa(model, actions="written"))(QUESTION)).evidence
    assert item.answers == ("Lima",)
    assert "<kb:ada_pike> <kb:mentor>" in item.text
    assert "Triple: Bo_Lund | city | Lima" in item.text
    histories = [prompt[-1].text for prompt, text in model.calls if text == QUESTION]
    assert any(
        "SearchNodes()\nSearchGraphPatterns(kb:ada_pike)\nExecuteSPARQL(" in history for history in histories
    )
    assert not any("guru" in history or "live" in history or "Ada Pike" in history for history in histories)
    assert max(history.count("Observation:") for history in histories) == 1


async def test_llm_proposer_invalid_query_is_retried_with_error(start_kbqa):
    model = ScriptedModel(
        replay_plan(['Action: ExecuteSPARQL("SELECT ?x WHERE {")', *PLAN[2:]]), score_history
    )
    selection = await (await start_kbqa(model, actions="written"))(QUESTION)
    assert (selection.evidence[0].answers, selection.source_details["kbqa"]["failed_expansions"]) == (
        ("Lima",),
        1,
    )
    assert any(prompt[-1].text.startswith("Observation: Error") for prompt, _ in model.calls)


async def test_llm_proposer_only_failing_actions_stops_after_two_requests(start_kbqa):
    for reply in ("Action: Done", "It is Paris.", 'Action: ExecuteSPARQL("DROP ALL")'):
        selection = await (
            await start_kbqa(ScriptedModel(replay_plan([reply]), score_history), actions="written")
        )(QUESTION)
        assert (selection.evidence, selection.usage.requests) == ([], 2)


async def test_llm_proposer_rollout_reward_returns_answer(start_kbqa):
    selection = await (await start_kbqa(ScriptedModel(replay_plan(PLAN)), actions="written"))(QUESTION)
    assert (selection.evidence[0].answers, selection.trace.messages) == (("Lima",), [])


async def test_llm_proposer_solved_question_is_shown_with_inferred_query(start_kbqa):
    model = ScriptedModel(replay_plan(PLAN), score_history)
    ask_question = await start_kbqa(
        model, actions="written", solved=[("What is Ed Wren's mentor's city?", "Nice")]
    )
    await ask_question(QUESTION)
    shot = "Its query: SELECT DISTINCT ?answer WHERE { kb:ed_wren kb:mentor ?x1 . ?x1 kb:city ?answer . }"
    assert shot in model.calls[0][0][-1].text
