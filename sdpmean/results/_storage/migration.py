"""Convert the documents of formats 1 and 2, one format at a time, to the present schema."""

import math
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from sdpmean._typing import Array
from sdpmean.certificates.median import MedianCertificate, MedianDuals
from sdpmean.results._storage.codec import decode
from sdpmean.results._storage.schema import get_key

# A part of a JSON document, whose type is checked when it is decoded.
type Node = Any

_RECORDS = {
    "Estimate": "fit",
    "Info": "info",
    "CentralityCertificate": "centrality",
    "MedianCertificate": "median",
    "MedianDuals": "median_duals",
    "PointSets": "points",
    "SlabCertificate": "slabs",
    "Level": "level",
    "Evidence": "evidence",
    "Sampling": "sampling",
    "Blocking": "blocking",
    "Spread": "noise",
    "SlabRecipe": "slab_rule",
    "Descent": "descent",
    "Reweighting": "reweighting",
    "Clipping": "clipping",
}


def read_format_1(node: Node, arrays: dict[str, Array]) -> SimpleNamespace:
    """Return the fit of a format 1 document, which named the classes of release 0.1.0."""
    if "record" in node:
        raise ValueError("it says format 1, but has the records of a later format")
    fit = read_format_2(_convert_classes(node, arrays), arrays)
    if isinstance(fit.certificate, MedianCertificate) and isinstance(fit.duals, MedianDuals):
        # Format 1 left all rounding of a median to `verify`, which now excuses only so much.
        certificate = fit.certificate.add_rounding_error(fit.duals.points)
        fit.certificate, fit.duals = certificate, replace(fit.duals, certificate=certificate)
    return fit


def read_format_2(fit: Node, arrays: dict[str, Array]) -> SimpleNamespace:
    """Return the fit of a format 2 document, which kept neither dropped rows nor error terms."""
    if "dropped" in fit:
        raise ValueError("it says format 2, but has the records of a later format")
    if fit["proof"]:
        fit["proof"]["filters"] = []
    arrays["no rows"] = np.empty(0, int)
    fit["dropped"] = {"array": "no rows"}
    fit["info"]["solvers"] = {"named": {}}
    if evidence := fit["evidence"]:
        evidence["sampling"]["unit"] = fit["info"]["unit"]
        evidence["sampling"] |= {"key_codes": None, **_name_side_columns(evidence["sampling"])}
        evidence |= dict.fromkeys(("constraints", "readings", "column_proof"))
        evidence["split_proof"] = []
        margins = evidence["margins"] or _derive_margins(fit["location"], evidence["noise"], arrays)
        evidence["margins"] = margins | dict.fromkeys(("counts", "terms", "key_codes"))
    return decode(fit, arrays)


def _name_side_columns(sampling: Node) -> dict[str, object]:
    """Return which column held the weights and which the keys, where format 2 leaves no doubt."""
    match sampling["side_columns"]:
        case [weights, keys]:
            return {"weights_column": weights, "keys_column": keys}
        case [weights] if not sampling["keys"]:
            return {"weights_column": weights, "keys_column": None}
        case [keys] if not sampling["weights"] and not sampling["mask"]:
            return {"weights_column": None, "keys_column": keys}
    return dict.fromkeys(("weights_column", "keys_column"))


def _derive_margins(location: Node, noise: Node, arrays: dict[str, Array]) -> dict[str, object]:
    """Return margins for format 1, which allow for the most skew that its tails could hold."""
    spread = decode(noise, arrays)
    margins = {
        "centers": np.stack([decode(location, arrays) - spread.bias] * 2),
        "errors": np.stack([spread.errors] * 2),
        "skews": np.outer([1, -1], spread.column_tails),
        "dofs": np.full((2, len(spread.errors)), spread.dof),
    }
    arrays.update(margins)
    return {"record": "margins"} | {name: {"array": name} for name in margins}


def _convert_classes(node: Node, arrays: dict[str, Array]) -> Node:
    match node:
        case list():
            return [_convert_classes(item, arrays) for item in node]
        case {"dict": items}:
            return {"named": items}
        case {"class": name, "fields": {"dict": fields}}:
            record = {get_key(k): _convert_classes(item, arrays) for k, item in fields.items()}
            if name == "Estimate":
                record |= {"proof": None, "notes": []}
            if name == "Info":
                record |= {"omitted": 0, "unit": None}
            if name == "Evidence":
                record["margins"] = None
                _split_sampling(record, arrays)
            return {"record": _RECORDS[name], **record}
    return node


def _split_sampling(evidence: dict[str, Any], arrays: dict[str, Array]) -> None:
    """Move the counts that only the centrality bound uses into a record of their own."""
    sampling = evidence["sampling"]
    blocking = sampling["blocking"]
    counts = {key: sampling.pop(key) for key in ("smallest_block", "corrupted")}
    evidence["centrality_bound"] = {"record": "centrality_bound", **counts}
    # Only each row's block was kept, so the blocks stand in for the keys.
    sampling |= {"units": None, "keys": blocking["labels"], "side_columns": [], "serial": False}
    sampling |= dict.fromkeys(("weights", "mask", "fill"))
    if blocking["labels"]:
        arrays["key labels"] = np.arange(blocking["count"], dtype=np.uint64)
        blocking["labels"] = {"array": "key labels"}
    if math.isnan(counts["smallest_block"]):
        blocking["scheme"] = "accumulated by key"
