"""Nearest class mean, RanPAC and a linear head, on the frozen backbone's [CLS] token at 224 px.

Each is fitted on exactly the images that accuracy.py trains on, and reports its mean accuracy over tasks.
The linear head sees all labels at once. It is saved for the baselines of speed.py.
"""

import argparse

import numpy as np
import scipy.linalg
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold

from dap_serve.decision.statistics import l2_normalize
from dap_serve.engines.engine import Engine, create_engine
from dap_serve.formats.base import Base
from dap_training.data.dataset import read_dataset
from datasets import add_model_arguments, create_parser, get_result, read_tasks
from runtime_baselines import BASELINE_SIZE
from stacks import get_frozen_base, get_head_path, open_encoder

RANDOM_FEATURE_COUNT = 5000
RIDGE_PENALTIES = (1e0, 1e1, 1e2, 1e3, 1e4)
L2_PENALTIES = (1e-1, 1e-2, 1e-3)
VALIDATION_FRACTION = 0.2


def predict_nearest_mean(train: np.ndarray, labels: np.ndarray, test: np.ndarray) -> np.ndarray:
    """Features [n, d] with `labels` [n], and test features [m, d] → predicted labels [m]."""
    means = np.stack([train[labels == label].mean(0) for label in range(labels.max() + 1)])
    return (l2_normalize(test) @ l2_normalize(means).T).argmax(1)


def predict_ranpac(train: np.ndarray, labels: np.ndarray, test: np.ndarray) -> np.ndarray:
    """Ridge regression on random ReLU features (McDonnell et al. 2023), without its first-task adapter.

    Its sums do not depend on the order of the tasks, so one fit equals the continual one.
    """
    random = np.random.default_rng(0)
    projection = random.standard_normal((train.shape[1], RANDOM_FEATURE_COUNT), np.float32)
    features, test_features = ((l2_normalize(tokens) @ projection).clip(0) for tokens in (train, test))
    targets = np.eye(labels.max() + 1)[labels]

    def solve_ridge(rows: np.ndarray, penalties: tuple[float, ...]) -> list[np.ndarray]:
        """Solve the smaller of the primal and the dual system, in float64 for its conditioning."""
        x = features[rows].astype(np.float64)
        is_dual = len(x) < RANDOM_FEATURE_COUNT
        gram, moments = (x @ x.T, targets[rows]) if is_dual else (x.T @ x, x.T @ targets[rows])
        factors = (scipy.linalg.cho_factor(gram + penalty * np.eye(len(gram))) for penalty in penalties)
        solutions = [scipy.linalg.cho_solve(factor, moments) for factor in factors]
        return [x.T @ solution for solution in solutions] if is_dual else solutions

    is_validation = random.random(len(labels)) < VALIDATION_FRACTION
    errors = [
        np.square(features[is_validation] @ weight - targets[is_validation]).sum()
        for weight in solve_ridge(~is_validation, RIDGE_PENALTIES)
    ]
    (weight,) = solve_ridge(np.arange(len(labels)), (RIDGE_PENALTIES[np.argmin(errors)],))
    return (test_features @ weight).argmax(1)


def fit_linear_head(train: np.ndarray, labels: np.ndarray) -> LogisticRegression:
    folds = StratifiedKFold(3, shuffle=True, random_state=0)
    search = GridSearchCV(LogisticRegression(max_iter=300), {"alpha": L2_PENALTIES}, cv=folds)
    return search.fit(train, labels).best_estimator_


def measure_baselines(arguments: argparse.Namespace, name: str, base: Base, engine: Engine) -> dict:
    tasks = read_tasks(arguments.data, name, max_images=arguments.images)
    train_examples, train_queries = [], []
    test_sets = [task.select_splits("test").examples for task in tasks]
    test_examples = [example for test_set in test_sets for example in test_set]
    with open_encoder(base, engine, arguments.work) as encoder:
        for task in tasks:  # as `run_training` does, which drops duplicates and copies of test images
            dataset, features = read_dataset(task.select_training_data(), encoder, base.generator, seed=0)
            train_examples += dataset.examples
            train_queries.append(encoder.split_features(features)[1])
        test_queries = encoder.encode_examples(test_examples, base.generator, "Encoding")
    train, test = (  # a query starts with the [CLS] token
        l2_normalize(queries[:, : base.architecture.width])
        for queries in (np.concatenate(train_queries), test_queries)
    )
    label_names, labels = np.unique([example.label for example in train_examples], return_inverse=True)
    head = fit_linear_head(train, labels)
    weight = head.coef_.T.astype(np.float32)
    np.savez(get_head_path(arguments.work, name), weight=weight, bias=head.intercept_, labels=label_names)
    predictions = {
        "nearest_mean": predict_nearest_mean(train, labels, test),
        "ranpac": predict_ranpac(train, labels, test),
        "linear_head": head.predict(test),
    }
    expected = np.array([example.label for example in test_examples])
    test_tasks = np.repeat(np.arange(len(tasks)), [len(test_set) for test_set in test_sets])
    return {"training_images": len(labels), "precision": engine.precision} | {
        baseline: np.mean(
            np.bincount(test_tasks, label_names[predicted] == expected) / np.bincount(test_tasks)
        )
        for baseline, predicted in predictions.items()
    }


def main() -> None:
    parser = create_parser(__doc__, has_sets=True)
    add_model_arguments(parser)
    parser.set_defaults(size=BASELINE_SIZE)
    arguments = parser.parse_args()
    base = get_frozen_base(arguments.work, arguments.backbone, arguments.size)
    engine = create_engine(base, bulk=True, device=arguments.device)
    for name in arguments.sets:
        get_result(arguments, f"frozen-baselines-{name}", measure_baselines, arguments, name, base, engine)


if __name__ == "__main__":
    main()
