"""Adapters that come with gepa, with only the import of `optimize` changed."""

import lessons
import pytest

from flashevolve.adapters.gepa import optimize, prepare
from flashevolve.testing import simulate

pytest.importorskip("gepa")
from gepa.adapters.default_adapter.default_adapter import DefaultAdapter
from gepa.adapters.generic_rag_adapter import GenericRAGAdapter, VectorStoreInterface
from gepa.adapters.optimize_anything_adapter.optimize_anything_adapter import (
    OptimizeAnythingAdapter,
)


def learnt(adapter, seed, rows):
    given = seed, rows, None, adapter, None, None, lessons.reflector
    return optimize(*given, max_metric_calls=250, search="paper")


def test_the_default_adapter():
    result = learnt(DefaultAdapter(lessons.solver), {"prompt": lessons.SEED}, lessons.rows(4))
    assert result.val_aggregate_scores[result.best_idx] == 1
    assert result.best_outputs_valset[0][-1][1] == {"full_assistant_response": "right"}


def test_the_default_adapter_under_the_default_search():
    given = {"adapter": DefaultAdapter(lessons.solver), "reflection_lm": lessons.adding_lessons}
    job = prepare({"prompt": lessons.SEED}, lessons.rows(8), **given, max_metric_calls=80)
    assert simulate(job).result.best_score == 1


def test_the_rag_adapter():
    class Store(VectorStoreInterface):
        def similarity_search(self, query, k=5, filters=None):
            return [{"content": f"hint-{query[-1]}", "metadata": {"doc_id": query[-1]}, "score": 1}]

        vector_search = similarity_search

        def get_collection_info(self):
            return {}

    rows = [
        {"query": row["input"], "ground_truth_answer": "right", "relevant_doc_ids": [str(number)]}
        for number, row in enumerate(lessons.rows(3))
    ]
    adapter = GenericRAGAdapter(Store(), lessons.solver)
    result = learnt(adapter, {"answer_generation": lessons.SEED}, rows)
    assert result.val_aggregate_scores[result.best_idx] > result.val_aggregate_scores[0]
    assert "rule-" in result.best_candidate["answer_generation"]


def test_the_optimize_anything_adapter():
    def evaluator(candidate, example, opt_state):
        score = float(f"rule-{example}" in candidate["text"])
        return score, None, {"advice": "" if score else f"hint-{example}", "scores": {"hit": score}}

    result = learnt(OptimizeAnythingAdapter(evaluator), {"text": lessons.SEED}, [0, 1, 2])
    assert result.objective_pareto_front == {"hit": 1}
