"""Batch, task and order invariance. The export and service tests check that the runtimes agree."""

import itertools
import random

import pytest

from dap_serve import Classifier


def predict_without_version(stack, images):
    return [(result.top, result.task, result.unknown) for result in Classifier(stack).predict(images)]


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_prediction_is_independent_of_batch(low_confidence_stack, images, precision):
    classifier = Classifier(low_confidence_stack, precision=precision)
    alone = {image: classifier.predict([image])[0] for image in images}
    shuffled = random.Random(0).sample(images, len(images))
    assert classifier.predict(shuffled) == [alone[image] for image in shuffled]
    assert {prediction.task for prediction in alone.values()} == {"low", "mid", "high"}
    assert {prediction.second_pass for prediction in alone.values()} == {True, False}


@pytest.mark.parametrize("name", ["low", "mid", "high"])
def test_named_task_is_independent_of_other_tasks(create_stack, full_stack, images, name):
    expected, actual = (
        Classifier(stack).predict(images, task=name) for stack in (create_stack(name), full_stack)
    )
    assert [prediction.top for prediction in actual] == [prediction.top for prediction in expected]


def test_predictions_are_independent_of_add_order(create_stack, full_stack, images):
    expected = predict_without_version(full_stack, images)
    for order in itertools.permutations(["low", "mid", "high"]):
        assert predict_without_version(create_stack(*order), images) == expected


def test_remove_task_restores_predictions(create_stack, checkpoints, images):
    stack = create_stack("low", "mid")
    expected = predict_without_version(stack, images)
    stack.add(checkpoints["high"])
    assert predict_without_version(stack, images) != expected
    stack.remove("high")
    assert predict_without_version(stack, images) == expected
