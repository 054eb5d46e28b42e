"""Renders an evaluation as one self-contained HTML page."""

import base64
import io
import math
from collections import Counter
from importlib.resources import files

from jinja2 import Template
from PIL import Image

from dap_training.data.index import Example
from dap_training.evaluation.comparison import select_changed_pairs
from dap_training.evaluation.formatting import format_subject, format_summary
from dap_training.evaluation.runner import EvaluationRun

MAX_MATRIX_LABELS = 100
MAX_GALLERY_IMAGES = 48
MAX_CURVE_POINTS = 500
THUMBNAIL_SIZE = 160


def render_report(run: EvaluationRun) -> str:
    summary, curve = run.summary, run.precision_curve
    mistakes = sorted(
        (result for result in run.results if not result.is_correct), key=lambda result: -result.confidence
    )
    error_counts = Counter(label for result in mistakes for label in (result.example.label, result.predicted))
    matrix_labels = sorted(summary.labels, key=lambda score: -error_counts[score.label])[:MAX_MATRIX_LABELS]
    curve = curve[:: -math.ceil(len(curve) / MAX_CURVE_POINTS)]  # backwards, to keep the full coverage
    return Template((files(__package__) / "report.html").read_text("utf-8"), autoescape=True).render(
        summary=summary,
        subject=format_subject(summary),
        figures=format_summary(summary),
        confusion_counts=Counter((result.example.label, result.predicted) for result in run.results),
        matrix_labels=sorted(matrix_labels, key=lambda score: score.label),
        mistakes=mistakes[:MAX_GALLERY_IMAGES],
        worse_pairs=select_changed_pairs(run.pairs, is_correct=False)[:MAX_GALLERY_IMAGES],
        better_pairs=select_changed_pairs(run.pairs, is_correct=True)[:MAX_GALLERY_IMAGES],
        curve=curve,
        operating_point=next(
            (point for point in run.precision_curve if point.threshold == summary.threshold), None
        ),
        min_precision=min(math.floor(10 * min(point.precision for point in curve)) / 10, 0.9),
        encode_thumbnail=_encode_thumbnail,
    )


def _encode_thumbnail(example: Example) -> str:
    Image.fromarray(example.read_pixels(THUMBNAIL_SIZE)).save(buffer := io.BytesIO(), "JPEG", quality=85)
    return base64.b64encode(buffer.getvalue()).decode()
