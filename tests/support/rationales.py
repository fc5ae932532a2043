"""A scripted scorer that generates and verifies rationales."""

import itertools

from tests.support.fakes import ScriptedModel

INFORMATIVE = "It has floppy ears, a long muzzle and a wagging tail, so it is a dog."


IRRELEVANT = "Many families around the world love having a dog at home."


def is_generation_prompt(prompt):
    return "Explain step by step" in prompt[0].text


def make_scorer(*rationales, is_correct=lambda prompt: False):
    """Return a model that answers "dog" if the reasoning has "muzzle" or "dog", or if `is_correct(prompt)`."""
    queue = itertools.cycle(rationales)

    def generate_reply(prompt, _):
        reasoning = prompt[0].text.partition("Reasoning:")[2]
        if is_generation_prompt(prompt):
            return next(queue)
        return "dog" if "muzzle" in reasoning or "dog" in reasoning or is_correct(prompt) else "cat"

    return ScriptedModel(generate_reply)
