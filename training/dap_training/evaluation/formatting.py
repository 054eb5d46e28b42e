"""An evaluation's headline figures as text, for the terminal and the HTML report."""

from dap_training.evaluation.runner import EvaluationSummary


def format_subject(summary: EvaluationSummary) -> str:
    """Name what was evaluated, such as "version 3 with 'bark'"."""
    task_names = ", ".join(map(repr, summary.checkpoint_tasks))
    return f"version {summary.version}" + (f" with {task_names}" if task_names else "")


def format_summary(summary: EvaluationSummary) -> dict[str, str]:
    """Return each figure that was measured, by title."""
    lines = {
        "Accuracy": f"{summary.accuracy:.2%} on {summary.images:,} images "
        f"({_format_interval(summary.accuracy_interval)}), at {format_subject(summary)}"
    }
    if summary.other_images:
        auroc = "" if summary.unknown_auroc is None else f" (AUROC {summary.unknown_auroc:.3f})"
        lines["Counted as errors, since the stack lacks their labels"] = (
            f"{summary.other_images:,} images, {summary.other_unknown_share:.1%} flagged as unknown{auroc}"
        )
        lines["Accuracy on known labels"] = f"{summary.known_accuracy:.2%} on {summary.known_images:,} images"
    if summary.matching_accuracy is not None:
        lines["Task matching"] = f"{summary.matching_accuracy:.2%}"
    lines |= {
        "Expected calibration error": f"{summary.calibration_error:.3f}",
        "Flagged as unknown": f"{summary.unknown_share:.1%}",
        "Early exits": f"{summary.early_exit_share:.1%}",
        "Second passes": f"{summary.second_pass_share:.1%}",
    }
    if comparison := summary.comparison:
        lines[f"Accuracy of version {comparison.version}"] = (
            f"{comparison.accuracy:.2%}; images better now: {len(comparison.better.images):,}, "
            f"worse: {len(comparison.worse.images):,}"
        )
    if summary.target_precision is not None:
        lines[f"Threshold for a precision of {summary.target_precision:g}"] = (
            f"{summary.threshold}, with a coverage of {summary.coverage:.1%} "
            f"(precision's {_format_interval(summary.precision_interval)})"
            if summary.precision_interval
            else "none reaches it"
        )
    return lines


def _format_interval(interval: tuple[float, float]) -> str:
    return "95% interval {:.1%} to {:.1%}".format(*interval)
