import json
import random

import pytest

from tests.support.fakes import make_example, make_hit
from treeshot.ranking.field_vote import fit_field_models, predict_fields, restrict_fields
from treeshot.types import Problem

VENDORS = ["Acme", "Birch", "Cobalt", "Delta"]
QUERY = Problem("Extract the fields.")
SCHEMA = json.dumps({"properties": {"vendor": {"enum": VENDORS}, "paid": {"type": "boolean"}}})


def make_receipt(rng, vendor):
    answer = {"vendor": vendor, "total": rng.randrange(10**6), "paid": rng.random() < 0.5}
    return make_example(str(answer["total"]), answer=json.dumps(answer))


def make_receipt_hits(rng, vendor):
    """Return three hits per stored vendor, best first. Those of `vendor` are much more similar."""
    hits = [
        make_hit(
            make_receipt(rng, name),
            rng.uniform(0.93, 0.97) if name == vendor else rng.uniform(0.78, 0.84),
            rng.uniform(0.25, 0.33) if name == vendor else rng.uniform(0, 0.03),
        )
        for name in VENDORS * 3
    ]
    return sorted(hits, key=lambda hit: -hit.similarity.score)


@pytest.fixture(scope="module")
def models():
    rng = random.Random(2)
    return fit_field_models(
        [(make_receipt(rng, name), make_receipt_hits(rng, name)) for name in VENDORS * 10]
    )


def test_fit_field_models_only_recurring_field_is_predictable(models):
    assert {model.path: model.is_predictable for model in models} == {
        ("vendor",): True,
        ("total",): False,
        ("paid",): False,
    }


def test_fit_field_models_plain_answers_returns_no_model():
    assert fit_field_models([(make_example("a"), [make_hit(make_example("b"))])] * 10) == ()


def test_restrict_fields_known_vendor_shows_only_agreeing_vendor(models):
    hits = restrict_fields(models, QUERY, make_receipt_hits(random.Random(1), "Birch"))
    assert [hit.visible_fields for hit in hits] == [(("vendor",),)] * 3 + [()] * 9
    assert all("Birch" in hit.example.answer for hit in hits[:3])


def test_restrict_fields_unknown_vendor_returns_nothing(models):
    hits = make_receipt_hits(random.Random(1), "Elm")
    unanimous_hits = [make_hit(hit.example, 0.83, 0.33) for hit in hits if "Acme" in hit.example.answer]
    assert restrict_fields(models, QUERY, hits) == restrict_fields(models, QUERY, unanimous_hits) == []


def test_predict_fields_enumerated_field_needs_no_confidence_but_must_be_predictable(models):
    predictions = predict_fields(
        models, Problem("", schema=SCHEMA), make_receipt_hits(random.Random(1), "Elm")
    )
    assert list(predictions) == [("vendor",)]


def test_restrict_fields_uncalibrated_shows_only_enumerated_fields():
    hits = make_receipt_hits(random.Random(1), "Acme")
    assert restrict_fields((), QUERY, hits) == []
    assert restrict_fields((), Problem("", schema=SCHEMA), hits)[0].visible_fields == (("vendor",), ("paid",))


def test_restrict_fields_plain_answer_or_stored_copy_is_unchanged():
    plain_hits = [make_hit(make_example("a"))]
    copies = [make_hit(make_receipt(random.Random(1), "Acme"))]
    assert restrict_fields((), QUERY, plain_hits) == plain_hits
    assert restrict_fields((), copies[0].example.problem, copies) == copies
