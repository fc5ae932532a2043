"""Question texts and parsed questions for prompt and model tests."""

from treeshot.prompts.question_parser import parse_question
from treeshot.types import Turn

ONE_WORD_QUESTION = "What colour is this? Answer in one word."


def parse_text(text, **options):
    return parse_question(Turn("user", (text,)), **options)
