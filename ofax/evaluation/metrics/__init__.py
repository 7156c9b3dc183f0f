"""The metrics of explanations. A new one is a file here, and a line in this table."""

from ofax.evaluation.metrics import bertscore, bleu, boxes, cider, meteor, rouge, spice
from ofax.evaluation.metrics.base import Metric

METRICS: dict[str, Metric] = {
    metric.name: metric
    for metric in (
        *bleu.METRICS,
        meteor.METRIC,
        rouge.METRIC,
        cider.METRIC,
        spice.METRIC,
        bertscore.METRIC,
        *boxes.METRICS,
    )
}
